package qp

import (
	"cmp"

	"github.com/tcpverbs/tcpverbs/internal/fifo"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file fetches payloads that are out of the CPU's reach into buffers, ahead of their sending.

// A position is a byte of a message. Messages are numbered in the order in which they are sent.
type position struct {
	message uint64
	offset  uint32
}

// A piece is the part of a payload that fits one buffer.
type piece struct {
	position
	buffer *mem.Buffer
	copies []*mem.Copy
	err    error
}

// readAhead has the pieces that are next to be sent.
type readAhead struct {
	pieces fifo.Queue[piece]
	next   position // of the piece that would follow them
}

const maxPieces = maxStaged / mem.BufferSize

// seek drops pieces until the first has a position, or none is left.
func (a *readAhead) seek(at position) {
	for a.pieces.Len() > 0 {
		if p := a.pieces.Front(); p.message == at.message && at.offset-p.offset < uint32(len(p.buffer.Bytes)) {
			return
		}
		a.drop()
	}
	a.next = at
}

func (a *readAhead) drop() {
	p := a.pieces.Pop()
	p.buffer.Release()
	*p = piece{}
}

func (a *readAhead) clear() {
	for a.pieces.Len() > 0 {
		a.drop()
	}
}

// add starts on the next piece, which is of a payload of total bytes.
func (a *readAhead) add(q *QP, user *mem.User, list []verbs.SGE, total uint32, want verbs.Access) {
	n := min(total-a.next.offset, mem.BufferSize)
	p := a.pieces.Push()
	*p = piece{position: a.next, buffer: mem.NewBuffer(int(n))}
	bytes := p.buffer.Bytes
	for sge := range slice(list, p.offset, n) {
		if span, ok := user.Resolve(sge, want); span.Offloaded() != nil {
			c := &mem.Copy{Buffer: p.buffer, Bytes: bytes[:sge.Length]}
			q.startCopy(span, c)
			p.copies = append(p.copies, c)
		} else if !ok || !span.Load(bytes[:sge.Length]) {
			p.err = cmp.Or(p.err, user.Explain(sge, want))
		}
		bytes = bytes[sge.Length:]
	}
	q.awaitCopies()
	a.next.offset += n
	if a.next.offset == total {
		a.next = position{message: a.next.message + 1}
	}
}

// ready returns how many bytes of the first piece, from an offset in its message on, can be sent.
func (a *readAhead) ready(offset uint32) uint32 {
	p := a.pieces.Front()
	for _, c := range p.copies {
		finished, err := c.Result()
		if !finished {
			return 0
		}
		p.err = cmp.Or(p.err, err)
	}
	return p.offset + uint32(len(p.buffer.Bytes)) - offset
}

func (a *readAhead) source(q *QP) Source {
	p := a.pieces.Front()
	return Source{q: q, bytes: p.buffer.Bytes, start: p.offset, ahead: a, err: p.err}
}

func (r *Requester) offloads(w *queue.SendWQE) bool {
	return w.Class == Carrying && offloaded(&r.q.user, w.List(), uint32(w.Total), 0)
}

// readAhead returns how much of a request's payload, from a position on, can be sent. As a card does, it
// reads on into the requests after that, up to a fence.
func (r *Requester) readAhead(at position) uint32 {
	a := &r.ahead
	a.seek(at)
	for a.pieces.Len() < maxPieces && a.next.message != r.sq.Tail() {
		w := r.sq.At(a.next.message)
		if a.next.message != at.message && (w.Has(verbs.SendFence) || !r.offloads(w)) {
			break
		}
		a.add(r.q, &r.q.user, w.List(), uint32(w.Total), 0)
	}
	return a.ready(at.offset)
}

// Prepare reports whether a response is ready to go on from an offset, and with up to how many bytes.
func (r *Responder) Prepare(p *Response, offset uint32) (left uint32, ready bool) {
	switch late := p.late; {
	case late != nil && !late.finished:
		return 0, false
	case late != nil:
		p.Value, p.Copied = late.value, append(p.Copied[:0], late.bytes...)
	case p.staged:
		a := &r.ahead
		a.seek(position{p.request, offset})
		for a.pieces.Len() < maxPieces && a.next.message == p.request {
			a.add(r.q, p.user, p.from[:], p.Length(), verbs.AccessRemoteRead)
		}
		left = a.ready(offset)
		return left, left > 0
	}
	return p.Length() - offset, true
}
