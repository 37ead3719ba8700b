package qp

import (
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// wordSize is how much of a message's end is stored last, and the longest word that is never torn.
	wordSize = 8
	// MaxHeld bounds the bytes that a Sink keeps until more have come: the end, from the start of its first word.
	MaxHeld = 2 * wordSize
)

// Sink places one arriving message. It checks the keys again for every piece,
// since a region can be closed between two of them.
//
// The stream may be cut anywhere, so bytes are held back until their word is whole,
// and the message's end until all of it is here.
type Sink struct {
	failed   func(error)
	open     bool   // it takes bytes
	messages uint64 // that have begun

	user        *mem.User
	list        []verbs.SGE
	want        verbs.Access
	total, done uint32
	claim       *check.Claim // or nil

	held  uint32 // of the bytes before done, those that are in carry
	carry [2 * MaxHeld]byte
	lead  []byte // the start of the last target, if it is the rest of a held word
	spare [wordSize]byte

	// In place of those, a message may go by steps.
	stepwise bool
	scatters bool // its body lands in pieces, for the check
	steps    steps
	buffer   *mem.Buffer // that is filling, or nil
	filled   int
}

// begin starts a message, and reports whether all of it can be placed.
func (s *Sink) begin(user *mem.User, list []verbs.SGE, total uint32, want verbs.Access) bool {
	s.close()
	s.messages++
	s.user, s.list, s.want, s.total, s.done, s.held, s.open = user, list, want, total, 0, 0, true
	s.stepwise, s.scatters, s.claim = !s.steps.idle() || offloaded(user, list, total, want), false, nil
	return s.check(checkList(user, list, total, want))
}

func (s *Sink) check(err error) bool {
	if err != nil {
		s.open = false
		s.failed(err)
	}
	return s.open
}

// Put places the next bytes, which do not pass the message's end. It reports whether the message
// goes on: if not, it has been refused or its request has failed.
func (s *Sink) Put(p []byte) bool {
	if s.stepwise {
		s.stage(p)
	} else if s.open && len(p) > 0 {
		s.check(s.put(p))
	}
	return s.open
}

// boundary returns how far the message may be stored while only n of its bytes are here.
func (s *Sink) boundary(n uint32) uint32 {
	n = min(n, s.total-min(s.total, wordSize))
	into := n
	for _, sge := range s.list {
		if into >= sge.Length {
			into -= sge.Length
			continue
		}
		if span, ok := s.user.Resolve(verbs.SGE{Addr: sge.Addr + uint64(into), Length: 1, LKey: sge.LKey}, s.want); ok {
			n -= min(into, span.Misalignment())
		}
		break
	}
	return n
}

func (s *Sink) put(p []byte) error {
	if s.held > 0 {
		at, n := s.done-s.held, uint32(copy(s.carry[s.held:], p))
		joined := s.carry[:s.held+n]
		s.held = 0
		if int(n) == len(p) {
			s.done, p = at, joined
		} else {
			cut := s.boundary(s.done + n)
			if err := s.store(at, joined[:cut-at]); err != nil {
				return err
			}
			s.done, p = cut, p[cut-s.done:]
		}
	}
	at := s.done
	s.done += uint32(len(p))
	if s.done == s.total {
		return s.store(at, p)
	}
	whole := max(s.boundary(s.done), at) - at
	err := s.store(at, p[:whole])
	s.held = uint32(copy(s.carry[:], p[whole:]))
	return err
}

func (s *Sink) store(at uint32, p []byte) error {
	for sge := range slice(s.list, at, uint32(len(p))) {
		if span, ok := s.user.Resolve(sge, s.want); !ok || !s.steps.q.store(s.claim, span, p[:sge.Length]) {
			return s.user.Explain(sge, s.want)
		}
		p = p[sge.Length:]
	}
	return nil
}

// Target appends the memory, if any, that can take up to n next bytes straight from a link. That never
// includes the message's end.
func (s *Sink) Target(parts [][]byte, n uint32) [][]byte {
	s.lead = nil
	if !s.open || s.steps.q.copies {
		return parts
	} else if s.stepwise {
		if n = min(n, s.total-s.done-1); n > 0 {
			parts = append(parts, s.room()[:min(len(s.room()), int(n))])
		}
		return parts
	}
	at, end := s.done, s.boundary(s.done+n)
	if s.held > 0 {
		for at++; at < min(end, s.done+wordSize) && s.boundary(at) != at; at++ {
		}
	}
	if at >= end {
		return parts
	}
	first := len(parts)
	if at > s.done {
		s.lead = s.spare[:at-s.done]
		parts = append(parts, s.lead)
	}
	for sge := range slice(s.list, at, end-at) {
		span, _ := s.user.Resolve(sge, s.want)
		direct := span.Direct()
		if direct == nil { // Put deals with it
			break
		}
		parts = append(parts, direct)
	}
	if s.lead != nil && len(parts) == first+1 {
		return parts[:first]
	}
	return parts
}

// Placed accounts for n bytes that were read into a Target. It reports what Put does.
func (s *Sink) Placed(n int) bool {
	lead := s.lead[:min(n, len(s.lead))]
	if s.stepwise && s.open {
		s.staged(n)
	} else if s.Put(lead) {
		s.done += uint32(n - len(lead))
	}
	return s.open
}
