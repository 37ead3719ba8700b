package qp

import (
	"iter"

	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// wordSize is how much of a message's end is stored last, and the longest word that is never torn.
	wordSize = 8
	// maxHeld bounds the bytes that wait for more: the end, from the start of its first word.
	maxHeld = 2 * wordSize
)

// slice yields the parts of a list that hold its n bytes from offset on.
func slice(list []verbs.SGE, offset, n uint32) iter.Seq[verbs.SGE] {
	return func(yield func(verbs.SGE) bool) {
		for i := 0; i < len(list) && n > 0; i++ {
			sge := list[i]
			if offset >= sge.Length {
				offset -= sge.Length
				continue
			}
			sge.Addr, sge.Length = sge.Addr+uint64(offset), min(sge.Length-offset, n)
			if offset, n = 0, n-sge.Length; !yield(sge) {
				return
			}
		}
	}
}

// checkList checks the keys of a list's first n bytes.
func checkList(user *mem.User, list []verbs.SGE, n uint32, want verbs.Access) error {
	for sge := range slice(list, 0, n) {
		if _, ok := user.Resolve(sge, want); !ok {
			return user.Explain(sge, want)
		}
	}
	return nil
}

// sink places one arriving message. It checks the keys again for every piece,
// since a region can be closed between two of them.
//
// The stream may be cut anywhere, so bytes are held back until their word is whole,
// and the message's end until all of it is here.
type sink struct {
	user        *mem.User
	list        []verbs.SGE
	want        verbs.Access
	total, done uint32

	held  uint32 // of the bytes before done, those that are in carry
	carry [2 * maxHeld]byte
	lead  []byte // the start of the last target, if it is the rest of a held word
	spare [wordSize]byte
}

// open starts a message, and checks that all of it can be placed.
func (s *sink) open(user *mem.User, list []verbs.SGE, total uint32, want verbs.Access) error {
	s.user, s.list, s.want, s.total, s.done, s.held = user, list, want, total, 0, 0
	return checkList(user, list, total, want)
}

// boundary returns how far the message may be stored while only n of its bytes are here.
func (s *sink) boundary(n uint32) uint32 {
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

// put places the next bytes, which do not pass the message's end.
func (s *sink) put(p []byte) error {
	if s.held > 0 {
		at, n := s.done-s.held, uint32(copy(s.carry[s.held:], p))
		joined := s.carry[:s.held+n]
		if s.held = 0; int(n) == len(p) {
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
	if s.done += uint32(len(p)); s.done == s.total {
		return s.store(at, p)
	}
	whole := max(s.boundary(s.done), at) - at
	err := s.store(at, p[:whole])
	s.held = uint32(copy(s.carry[:], p[whole:]))
	return err
}

func (s *sink) store(at uint32, p []byte) error {
	for sge := range slice(s.list, at, uint32(len(p))) {
		if span, ok := s.user.Resolve(sge, s.want); !ok || !span.Store(p[:sge.Length]) {
			return s.user.Explain(sge, s.want)
		}
		p = p[sge.Length:]
	}
	return nil
}

// target appends the memory that can take up to n next bytes straight from a socket. If
// that starts with s.lead, those bytes are for put.
func (s *sink) target(parts [][]byte, n uint32) [][]byte {
	at, end := s.done, s.boundary(s.done+n)
	if s.lead = nil; s.held > 0 {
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
		if direct == nil { // put deals with it
			break
		}
		parts = append(parts, direct)
	}
	if s.lead != nil && len(parts) == first+1 {
		return parts[:first]
	}
	return parts
}
