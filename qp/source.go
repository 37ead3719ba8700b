package qp

import (
	"iter"
	"slices"

	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// CopyLimit is the longest payload that is cheaper to copy than to point to.
const CopyLimit = 1 << 10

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
			offset, n = 0, n-sge.Length
			if !yield(sge) {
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

// Source is the payload of a request or a response.
type Source struct {
	q    *QP
	user *mem.User
	list []verbs.SGE
	want verbs.Access

	// In place of the list, the bytes from an offset on, or why there are none.
	bytes []byte
	start uint32
	ahead *readAhead // whose first piece they are, or nil
	err   error
}

// Addr returns the address by which its key names the byte at an offset.
func (s *Source) Addr(offset uint32) uint64 {
	for first := range slice(s.list, offset, 1) {
		return first.Addr
	}
	return uint64(mem.RangeOf(s.bytes).Addr) + uint64(offset-s.start)
}

// AddTo adds n bytes from an offset on to a batch, which borrows the long parts. If a key fails it
// may have added some, and says why.
func (s *Source) AddTo(out *link.Output, offset, n uint32) error {
	return s.add(out, offset, n, !s.q.copies)
}

// CopyTo is AddTo for a batch that must borrow nothing.
func (s *Source) CopyTo(out *link.Output, offset, n uint32) error {
	return s.add(out, offset, n, false)
}

func (s *Source) add(out *link.Output, offset, n uint32, borrow bool) error {
	if len(s.list) == 0 {
		return s.addBytes(out, offset-s.start, n, borrow)
	}
	for sge := range slice(s.list, offset, n) {
		span, ok := s.user.Resolve(sge, s.want)
		if direct := span.Direct(); direct != nil && borrow && sge.Length > CopyLimit {
			out.Borrow(direct)
		} else if ok {
			start := len(out.Buf)
			out.Buf = slices.Grow(out.Buf, int(sge.Length))[:start+int(sge.Length)]
			ok = span.Load(out.Buf[start:])
		}
		if !ok {
			return s.user.Explain(sge, s.want)
		}
	}
	return nil
}

func (s *Source) addBytes(out *link.Output, at, n uint32, borrow bool) error {
	if s.err != nil {
		return s.err
	}
	if part := s.bytes[at:][:n]; s.ahead != nil && borrow && n > CopyLimit {
		out.BorrowFrom(s.ahead.pieces.Front().buffer, part)
	} else {
		out.Buf = append(out.Buf, part...)
	}
	if s.ahead != nil && int(at+n) == len(s.bytes) {
		s.ahead.drop()
	}
	return nil
}

// Faulted tells the QP that memory which it gave out, in a Target or a batch, could not be
// reached. From then on it copies every payload itself, and so finds the request that is to blame.
// It reports whether that is news.
func (q *QP) Faulted() bool {
	news := !q.copies
	q.copies, q.plain = true, false
	return news
}
