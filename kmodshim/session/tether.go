package session

import (
	"crypto/subtle"
	"errors"

	"github.com/tcpverbs/tcpverbs/framing"
)

// Tether joins two QPs between which an address is translated. Only one can reach the other, so
// it keeps a link open for both, and a token takes the place of its address.
type Tether struct {
	QPN   uint32 // the peer's
	Token framing.Token
	Dials bool
}

var errNotDialled = errors.New("the peer is behind address translation, and has not dialled")

// Tie gives the QP a tether until it is reset. That may be before or after RTR.
func (s *Session) Tie(t Tether) {
	if s.tether = t; s.config.QP.Receiving() && !s.linked {
		s.stopDial()
		s.keepLink()
	}
}

func (s *Session) tethered() bool {
	return s.tether.Token != framing.Token{} && s.tether.QPN == s.peer.QPN
}

// KeepsLink reports whether this side must have a link even when it has nothing to send.
func (s *Session) KeepsLink() bool { return s.tethered() && s.tether.Dials }

func (s *Session) keepLink() {
	if s.KeepsLink() {
		s.Connect()
	}
}

// isPeer reports whether an offer comes from the QP that ours is aimed at.
func (s *Session) isPeer(from Address, offer *framing.Greeting) bool {
	if s.tethered() {
		return from.QPN == s.peer.QPN && !s.tether.Dials && subtle.ConstantTimeCompare(offer.Token[:], s.tether.Token[:]) == 1
	}
	return from == s.peer
}
