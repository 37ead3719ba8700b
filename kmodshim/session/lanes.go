package session

import (
	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file says which further connections may join the link.

// WantLanes says how many connections the next greeting asks for.
func (s *Session) WantLanes(n int) { s.wantedLanes = n }

// Lanes returns how many the link may have: the fewer that its two greetings ask for.
func (s *Session) Lanes() int { return s.lanes }

func (s *Session) agreeOnLanes(theirs *framing.Greeting) {
	s.lanes = 1
	if s.reliable() {
		s.lanes = max(1, min(s.wantedLanes, int(theirs.Lanes)))
	}
}

// JoinOffer returns the greeting for a further lane, which the side that dialled the link sends.
func (s *Session) JoinOffer() framing.Greeting {
	g := s.greeting(framing.Offered)
	g.Features, g.Epoch, g.Lanes = g.Features&(framing.FeatureToken|framing.FeatureDetail)|framing.FeatureJoin, s.linkEpoch, 0
	return g
}

// Join answers such an offer. It must show all that a resume must, and the link's own epoch.
func (s *Session) Join(from verbs.GID, offer *framing.Greeting) (answer framing.Greeting, ok bool) {
	if !s.linked || !s.config.QP.Receiving() || !s.isPeer(Address{from, offer.SrcQPN}, offer) ||
		offer.Session != s.peerID || offer.PeerSession != s.id || offer.Epoch != s.linkEpoch {
		return answer, false
	}
	answer = s.JoinOffer()
	answer.Verdict, answer.Features = framing.Accepted, answer.Features&offer.Features
	return answer, true
}
