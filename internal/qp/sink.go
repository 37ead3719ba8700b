package qp

import (
	"iter"

	"github.com/tcpverbs/tcpverbs/internal/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// tailSize is how much of a message's end is stored last.
const tailSize = 8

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
type sink struct {
	user        *mem.User
	list        []verbs.SGE
	want        verbs.Access
	total, done uint32
	tail        [tailSize]byte // the message's end, until all of it is here
}

// open starts a message, and checks that all of it can be placed.
func (s *sink) open(user *mem.User, list []verbs.SGE, total uint32, want verbs.Access) error {
	s.user, s.list, s.want, s.total, s.done = user, list, want, total, 0
	return checkList(user, list, total, want)
}

// body returns where the message's tail starts.
func (s *sink) body() uint32 { return s.total - min(s.total, tailSize) }

// put places the next bytes, which do not pass the message's end.
func (s *sink) put(p []byte) error {
	at, body := s.done, s.body()
	s.done += uint32(len(p))
	if at <= body && s.done == s.total {
		return s.store(at, p)
	}
	if at < body {
		n := min(body-at, uint32(len(p)))
		if err := s.store(at, p[:n]); err != nil {
			return err
		}
		at, p = at+n, p[n:]
	}
	if len(p) == 0 {
		return nil
	}
	if copy(s.tail[at-body:], p); s.done < s.total {
		return nil
	}
	return s.store(body, s.tail[:s.total-body])
}

func (s *sink) store(at uint32, p []byte) error {
	body := s.body()
	for sge := range slice(s.list, at, uint32(len(p))) {
		at += sge.Length
		last := min(at-min(at, body), sge.Length)
		if span, ok := s.user.Resolve(sge, s.want); !ok || !span.Store(p[:sge.Length], int(last)) {
			return s.user.Explain(sge, s.want)
		}
		p = p[sge.Length:]
	}
	return nil
}

// target appends the memory that can take up to n next bytes straight from a socket.
func (s *sink) target(parts [][]byte, n uint32) [][]byte {
	body := s.body()
	for sge := range slice(s.list, s.done, min(n, body-min(body, s.done))) {
		span, _ := s.user.Resolve(sge, s.want)
		direct := span.Direct()
		if direct == nil { // put deals with it
			break
		}
		parts = append(parts, direct)
	}
	return parts
}
