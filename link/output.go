package link

import (
	"slices"

	"github.com/tcpverbs/tcpverbs/qp/mem"
)

const (
	// maxCopied and maxParts end a batch. One more frame, of up to 32 elements, still fits IOV_MAX.
	maxCopied = 128 << 10
	maxParts  = 1024 - 2*32 - 2
	// keepLimit is the largest buffer that is kept for another batch.
	keepLimit = 1 << 20
)

// Output is a batch of whole frames on its way to a link. Headers and small
// payloads are copied into it; large payloads stay in registered memory.
type Output struct {
	// Buf has what has been copied. A protocol appends to it.
	Buf []byte

	limit     int
	listed    int // Buf[listed:] is not yet in parts
	parts     [][]byte
	sent      int           // parts that have left
	borrowed  int           // bytes of registered memory in parts
	low, high uintptr       // the addresses between which those lie
	buffers   []*mem.Buffer // that it uses
}

// Reset empties o for a batch of about limit bytes, which bounds its frames too.
func (o *Output) Reset(limit int) {
	clear(o.parts)
	for _, b := range o.buffers {
		b.Release()
	}
	if cap(o.Buf) > keepLimit {
		o.Buf = nil
	}
	*o = Output{limit: limit, Buf: o.Buf[:0], parts: o.parts[:0]}
}

// Clear empties a batch that has borrowed nothing.
func (o *Output) Clear() {
	o.Buf = o.Buf[:0]
	if cap(o.Buf) > keepLimit || len(o.parts) > 0 {
		o.Reset(o.limit)
	}
}

// Limit returns the size at which the batch is full.
func (o *Output) Limit() int { return o.limit }

// SetLimit changes the limit of an empty batch.
func (o *Output) SetLimit(limit int) { o.limit = limit }

// CopyLimit returns the length of Buf at which the batch is full.
func (o *Output) CopyLimit() int { return min(o.limit-o.borrowed, maxCopied) }

// Full reports whether the batch has reached its limit, so that its protocol may have more.
func (o *Output) Full() bool { return len(o.Buf) >= o.CopyLimit() || len(o.parts) >= maxParts }

// Borrow adds registered memory, without a copy.
func (o *Output) Borrow(p []byte) {
	addr := mem.RangeOf(p).Addr
	if o.borrowed == 0 {
		o.low, o.high = addr, addr
	}
	o.cut()
	o.parts, o.borrowed = append(o.parts, p), o.borrowed+len(p)
	o.low, o.high = min(o.low, addr), max(o.high, addr+uintptr(len(p)))
}

// BorrowFrom is Borrow for part of a buffer, which o uses until Reset.
func (o *Output) BorrowFrom(b *mem.Buffer, p []byte) {
	b.Retain()
	o.buffers = append(o.buffers, b)
	o.Borrow(p)
}

// Borrowed returns how many of the batch's bytes lie in registered memory.
func (o *Output) Borrowed() int { return o.borrowed }

// MayBorrow reports whether the batch may refer to memory in r. A nil Output does not.
func (o *Output) MayBorrow(r *mem.Range) bool {
	return o != nil && o.borrowed > 0 && r.Addr < o.high && (o.low < r.Addr || uint64(o.low-r.Addr) < r.Length)
}

// A Mark is how much a batch has.
type Mark struct{ size, listed, parts, borrowed int }

// Mark returns the batch's end, for Truncate.
func (o *Output) Mark() Mark { return Mark{len(o.Buf), o.listed, len(o.parts), o.borrowed} }

// Truncate drops what has been added since a mark.
func (o *Output) Truncate(m Mark) {
	o.Buf, o.listed, o.parts, o.borrowed = o.Buf[:m.size], m.listed, o.parts[:m.parts], m.borrowed
}

// Parts returns what has still to be sent.
func (o *Output) Parts() [][]byte {
	o.cut()
	return o.parts[o.sent:]
}

func (o *Output) cut() {
	if o.listed < len(o.Buf) {
		o.parts, o.listed = append(o.parts, o.Buf[o.listed:]), len(o.Buf)
	}
}

// Advance drops n bytes that have been sent, and reports whether that was all.
func (o *Output) Advance(n int) bool {
	o.cut()
	for ; o.sent < len(o.parts); o.sent++ {
		part := &o.parts[o.sent]
		if n < len(*part) {
			*part = (*part)[n:]
			return false
		}
		n -= len(*part)
	}
	return true
}

// Detach copies what is unsent, so that o no longer refers to registered memory.
// It reports whether that memory was all there.
func (o *Output) Detach() bool {
	return o.borrowed == 0 || mem.Guard(func() { o.Replace(slices.Concat(o.Parts()...)) })
}

// Replace makes p, which o then owns, all that has to be sent. It returns the buffer that o had.
func (o *Output) Replace(p []byte) (spare []byte) {
	spare = o.Buf[:0]
	o.Reset(o.limit)
	o.Buf = p
	return spare
}
