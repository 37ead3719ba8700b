package qp

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/like"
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

	// These are for memory that is out of the CPU's reach.
	late    *late  // of an atomic or a short read
	staged  bool   // it is a long read,
	request uint64 // and this in Count
}

// late is a result that a step brings.
type late struct {
	finished bool
	value    uint64
	bytes    []byte
	err      error
}

// Length returns that of a read.
func (p *Response) Length() uint32 { return p.from[0].Length }

func (p *Response) setAtomic(old uint64) {
	p.Atomic, p.Value, p.Copied, p.from[0].Length, p.late, p.staged = true, old, p.Copied[:0], 0, nil, false
}

// setRead returns where the bytes of a short read go.
func (p *Response) setRead(user *mem.User, from verbs.SGE) []byte {
	p.Atomic, p.Copied, p.from[0], p.user, p.late, p.staged = false, p.Copied[:0], from, user, nil, false
	if n := int(from.Length); n <= CopyLimit {
		p.Copied = slices.Grow(p.Copied, n)[:n]
	}
	return p.Copied
}

// Source returns the payload of a response that Prepare has found ready.
func (r *Responder) Source(p *Response) Source {
	switch {
	case p.late != nil:
		return Source{q: r.q, bytes: p.Copied, err: p.late.err}
	case p.staged:
		return r.ahead.source(r.q)
	case p.Length() <= CopyLimit:
		return Source{q: r.q, bytes: p.Copied}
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
	switch span, ok := r.user.Resolve(from, verbs.AccessRemoteRead); {
	case from == flushWord:
		clear(copied)
	case span.Offloaded() != nil && req.Length > CopyLimit:
		response.staged, response.request, r.q.plain = true, r.count, false
	case span.Offloaded() != nil:
		r.fetch(response, from, verbs.AccessRemoteRead, nil)
	case !ok || !span.Load(copied):
		return r.deny("read", r.user.Explain(from, verbs.AccessRemoteRead))
	}
	return r.carriedOut(0)
}

// fetch has a step bring a response's result. With change it is an atomic.
func (r *Responder) fetch(response *Response, from verbs.SGE, want verbs.Access, change func(uint64) uint64) {
	result, buffer := new(late), mem.NewBuffer(int(from.Length))
	response.late = result
	r.sink.steps.add(&step{
		user: r.user, at: from, want: want, copy: mem.Copy{Buffer: buffer, Bytes: buffer.Bytes, Change: change}, ends: true,
		then: func(err error) {
			result.finished, result.err = true, err
			if change != nil {
				result.value = binary.NativeEndian.Uint64(buffer.Bytes)
			} else {
				result.bytes = slices.Clone(buffer.Bytes)
			}
		},
	})
	r.sink.steps.run()
}

func (r *Responder) atomic(req *Request, response *Response) Verdict {
	word, right := verbs.SGE{Addr: req.Addr, Length: wordSize, LKey: req.Key}, verbs.AccessRemoteAtomic
	if req.Op == verbs.OpAtomicWrite {
		right = verbs.AccessRemoteWrite
	}
	if r.q.attr.Access&right == 0 {
		return r.forbid(right)
	} else if right == verbs.AccessRemoteAtomic && !r.q.config.bounds.atomics {
		return r.Reject(r.q.config.Card.Need(like.Atomics))
	}
	span, ok := r.user.Resolve(word, right)
	if req.Addr%wordSize != 0 || ok && span.Misalignment() != 0 {
		return r.refuse(framing.NakInvalidRequest, 0, framing.CauseAlignment.Errorf("refused the peer's atomic: %#x is not aligned to 8 bytes", req.Addr))
	}
	var old uint64
	switch {
	case span.Offloaded() != nil && req.Op == verbs.OpAtomicWrite:
		buffer := mem.NewBuffer(wordSize)
		binary.NativeEndian.PutUint64(buffer.Bytes, req.Value)
		r.carriedOut(0)
		r.land(&step{user: r.user, at: word, want: right, copy: mem.Copy{Buffer: buffer, Bytes: buffer.Bytes, Store: true}}, nil, false)
		return Done
	case span.Offloaded() != nil:
		response.setAtomic(0)
		r.fetch(response, word, right, atomicChange(req.Op, req.Value, req.Compare))
		return r.carriedOut(0)
	case ok:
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
	r.carriedOut(0)
	r.land(&step{call: sync, blocks: true}, nil, false)
	return Done
}
