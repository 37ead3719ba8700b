package session

import (
	"cmp"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// EarlyWait is how long an early offer is worth holding, for its QP to reach RTR.
const EarlyWait = 100 * time.Millisecond

// Early reports whether an offer could be accepted once the QP has reached RTR, and not before.
func (s *Session) Early(offer *framing.Greeting) bool {
	return s.config.QP.State() < verbs.StateRTR && offer.PeerSession == 0
}

// Judge decides on an offer that names this QP and its kind. If the verdict is Accepted,
// Accept comes next. Any other is sent with the epoch, and the QP may have a probe to send.
func (s *Session) Judge(now Instant, from verbs.GID, offer *framing.Greeting) (_ framing.Verdict, epoch uint32) {
	switch {
	case s.Early(offer):
		return framing.NotYet, 0
	case !s.config.QP.Receiving():
		return framing.Gone, 0
	case !s.isPeer(Address{from, offer.SrcQPN}, offer) || offer.Session == 0:
		return framing.WrongPeer, 0
	case offer.PeerSession != 0 && offer.PeerSession != s.id:
		return framing.Gone, 0
	case s.lost:
		return framing.NotYet, 0
	case s.peerID != 0 && offer.Session != s.peerID:
		// Either the peer was reset and we missed its goodbye, or this is a
		// stranger. Only the peer's own port can say which.
		s.verifyPeer(now)
		return framing.NotYet, 0
	}
	s.epoch = max(s.epoch, offer.Epoch)
	if offer.Epoch <= s.linkEpoch || s.offered && s.winsCrossing() {
		return framing.NotYet, s.epoch
	}
	return framing.Accepted, s.epoch
}

// Explain follows a verdict of WrongPeer. It logs the first, and adds to the answer what the dialler may know.
func (s *Session) Explain(from verbs.GID, offer, answer *framing.Greeting) {
	if from == s.peer.GID && offer.SrcQPN != s.peer.QPN && offer.Features&framing.FeatureDetail != 0 {
		answer.Features, answer.AimedAt = framing.FeatureDetail, s.peer.QPN
	}
	if s.peerID == 0 && !s.translated() && !s.warnedOfStranger {
		s.warnedOfStranger = true
		s.config.Log.Warnf("%v: turned away QP %#x of %v, which is aimed at this QP and is not its peer; check dest_qp_num and the GID at both ends",
			s.owner, offer.SrcQPN, from)
	}
}

// Accept makes the offer's connection the link, on which the answer goes first. If the
// offer's positions cannot be right it reports false, and the connection is to be reset.
func (s *Session) Accept(now Instant, offer framing.Greeting) (answer framing.Greeting, ok bool) {
	offer.Epoch = s.epoch
	if s.bind(now, &offer) != nil {
		return answer, false
	}
	answer = s.greeting(framing.Accepted)
	answer.Features &= offer.Features
	if answer.Features&framing.FeatureDetail == 0 {
		answer.PathMTU, answer.Serves = 0, 0
	}
	if answer.Features&framing.FeatureLanes == 0 {
		answer.Lanes = 0
	}
	return answer, true
}

// greeting returns this side's, for an offer or an answer.
func (s *Session) greeting(verdict framing.Verdict) framing.Greeting {
	g := framing.Greeting{
		Kind: s.config.Kind, Verdict: verdict, Features: framing.FeatureFlush | framing.FeatureDetail, SrcQPN: s.config.QPN, DstQPN: s.peer.QPN,
		Session: s.id, PeerSession: s.peerID, Epoch: s.epoch,
	}
	if s.reliable() {
		g.Features |= framing.FeatureProbes
	}
	if s.reliable() && s.wantedLanes > 1 {
		g.Features, g.Lanes = g.Features|framing.FeatureLanes, uint8(s.wantedLanes)
	}
	attr := s.config.QP.Query()
	g.PathMTU, g.Serves = uint8(attr.PathMTU), attr.MaxDestRdAtomic
	if !s.config.QP.Strict() {
		g.Features |= framing.FeatureDeepReads
	}
	if s.KeepsLink() {
		g.Features, g.Token = g.Features|framing.FeatureToken, s.nat.Token
	}
	g.Requests, g.Responses = s.config.Stream.Positions()
	return g
}

// winsCrossing reports whether ours is the offer that counts, when both sides have one out.
func (s *Session) winsCrossing() bool {
	self := Address{s.config.QP.Source(), s.config.QPN}
	return cmp.Or(self.GID.Addr().Compare(s.peer.GID.Addr()), cmp.Compare(self.QPN, s.peer.QPN)) < 0
}

// verifyPeer finds out whether the known peer is still there, with as little disturbance as it can.
func (s *Session) verifyPeer(now Instant) {
	switch {
	case !s.linked, s.owner.Keepalive(true):
	case s.reliable():
		s.probe(now)
	default: // UC has no frame that does nothing
		s.LinkFailed(now, ErrSilent)
	}
	s.Connect()
}
