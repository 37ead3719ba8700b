package session

import (
	"crypto/subtle"
	"errors"

	"github.com/tcpverbs/tcpverbs/framing"
)

// NAT joins two QPs between which an address is translated. Only one can reach the other, so
// it keeps a link open for both, and a token takes the place of its address.
type NAT struct {
	QPN   uint32 // the peer's
	Token framing.Token
	Dials bool
}

var errNotDialled = errors.New("the peer is behind address translation, and has not dialled")

// SetNAT has the QP know its peer by a token until it is reset. It may be called before or after RTR.
func (s *Session) SetNAT(t NAT) {
	s.nat = t
	if s.config.QP.Receiving() && !s.linked {
		s.stopDial()
		s.keepLink()
	}
}

func (s *Session) translated() bool {
	return s.nat.Token != framing.Token{} && s.nat.QPN == s.peer.QPN
}

// KeepsLink reports whether this side must have a link even when it has nothing to send.
func (s *Session) KeepsLink() bool { return s.translated() && s.nat.Dials }

func (s *Session) keepLink() {
	if s.KeepsLink() {
		s.Connect()
	}
}

// isPeer reports whether an offer comes from the QP that ours is aimed at.
func (s *Session) isPeer(from Address, offer *framing.Greeting) bool {
	if s.translated() {
		return from.QPN == s.peer.QPN && !s.nat.Dials && subtle.ConstantTimeCompare(offer.Token[:], s.nat.Token[:]) == 1
	}
	return from == s.peer
}
