package qp

import (
	"fmt"
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the responder's part in requests that bring no payload: reads, atomics and flushes.

// Response is the answer to a read or an atomic. It keeps its buffer from one use to the next.
type Response struct {
	Atomic bool
	Value  uint64 // what an atomic found
	// Copied has a short read, which is copied as it arrives so that it cannot see a later write.
	Copied []byte
	from   [1]verbs.SGE
	user   *mem.User
}

// Length returns that of a read.
func (p *Response) Length() uint32 { return p.from[0].Length }

func (p *Response) setAtomic(old uint64) {
	p.Atomic, p.Value, p.Copied, p.from[0].Length = true, old, p.Copied[:0], 0
}

// setRead returns where the bytes of a short read go.
func (p *Response) setRead(user *mem.User, from verbs.SGE) []byte {
	p.Atomic, p.Copied, p.from[0], p.user = false, p.Copied[:0], from, user
	if n := int(from.Length); n <= CopyLimit {
		p.Copied = slices.Grow(p.Copied, n)[:n]
	}
	return p.Copied
}

// Source returns the payload of a response.
func (r *Responder) Source(p *Response) Source {
	if p.Length() <= CopyLimit {
		return Source{q: r.q, inline: p.Copied}
	}
	return Source{q: r.q, user: p.user, list: p.from[:], want: verbs.AccessRemoteRead}
}

// Responded counts a response that has wholly gone.
func (r *Responder) Responded(p *Response) {
	stats := &r.q.stats
	stats.SentMessages++
	stats.SentBytes += uint64(p.Length())
	if p.Atomic {
		stats.SentBytes += wordSize
	}
}

// flushWord reads as zero, under a key that no region can have. mlx5 devices keep such a word for
// finding out that earlier writes have landed, and UCX's strong fence reads this one on any other.
var flushWord = verbs.SGE{Length: 8, LKey: 0xFF}

func (r *Responder) read(req *Request, response *Response) Verdict {
	from := verbs.SGE{Addr: req.Addr, Length: req.Length, LKey: req.Key}
	if req.Length > 0 && r.q.attr.Access&verbs.AccessRemoteRead == 0 {
		return r.forbid(verbs.AccessRemoteRead)
	}
	copied := response.setRead(r.user, from)
	if from == flushWord {
		clear(copied)
	} else if span, ok := r.user.Resolve(from, verbs.AccessRemoteRead); !ok || !span.Load(copied) {
		return r.deny("read", r.user.Explain(from, verbs.AccessRemoteRead))
	}
	return r.carriedOut(0)
}

func (r *Responder) atomic(req *Request, response *Response) Verdict {
	word, right := verbs.SGE{Addr: req.Addr, Length: wordSize, LKey: req.Key}, verbs.AccessRemoteAtomic
	if req.Op == verbs.OpAtomicWrite {
		right = verbs.AccessRemoteWrite
	}
	if r.q.attr.Access&right == 0 {
		return r.forbid(right)
	}
	span, ok := r.user.Resolve(word, right)
	if req.Addr%wordSize != 0 || ok && span.Misalignment() != 0 {
		return r.refuse(framing.NakInvalidRequest, 0, framing.CauseAlignment.Errorf("refused the peer's atomic: %#x is not aligned to 8 bytes", req.Addr))
	}
	var old uint64
	if ok {
		old, ok = span.Update(atomicChange(req.Op, req.Value, req.Compare))
	}
	if !ok {
		return r.deny("atomic", r.user.Explain(word, right))
	}
	response.setAtomic(old)
	return r.carriedOut(0)
}

// atomicChange returns what an atomic does to its word.
func atomicChange(op verbs.Opcode, value, compare uint64) func(uint64) uint64 {
	return func(old uint64) uint64 {
		switch {
		case op == verbs.OpFetchAdd:
			return old + value
		case op == verbs.OpCompareSwap && old != compare:
			return old
		}
		return value
	}
}

// persist carries out a FLUSH. It has nothing to do for visibility, since requests are carried out in order.
func (r *Responder) persist(req *Request) Verdict {
	want := verbs.Access(req.Value&flushPlacements) * verbs.AccessFlushGlobal
	if want == 0 || req.Value&^(flushPlacements|flushWholeRegion) != 0 {
		return r.refuse(framing.NakInvalidRequest, 0, fmt.Errorf("refused the peer's flush: its type and level are %#x", req.Value))
	}
	sync, err := r.user.Flush(req.Addr, req.Compare, req.Key, want, req.Value&flushWholeRegion != 0)
	if err != nil {
		return r.deny("flush", err)
	} else if sync == nil {
		return r.carriedOut(0)
	}
	j := new(job)
	r.job = j
	r.q.owner.Background(func() { j.err = sync() }, func() { j.ended = true })
	return Busy
}

// job is the part of a request that blocks.
type job struct {
	ended bool
	err   error
}

// Resolvable reports whether Resolve has news.
func (r *Responder) Resolvable() bool { return r.job != nil && r.job.ended }

// Resolve returns what has become of the request that was Busy, which it may still be.
func (r *Responder) Resolve() Verdict {
	j := r.job
	if j == nil {
		return Refused
	} else if !j.ended {
		return Busy
	}
	r.job = nil
	if j.err != nil {
		return r.deny("flush", j.err)
	}
	return r.carriedOut(0)
}
