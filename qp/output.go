package qp

import (
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// copyLimit is the longest payload that is cheaper to copy than to point to.
	copyLimit = 1 << 10
	// maxCopied and maxParts end a batch. One more frame still fits IOV_MAX.
	maxCopied = 128 << 10
	maxParts  = 1024 - 2*MaxSGE - 2
	// keepLimit is the largest buffer that is kept for another batch.
	keepLimit = 1 << 20
)

// Output is a batch of whole frames on its way to a socket. Headers and small
// payloads are copied into it; large payloads stay in registered memory.
type Output struct {
	limit     int
	buf       []byte
	mark      int // buf[mark:] is not yet in parts
	parts     [][]byte
	sent      int     // parts that have left
	borrowed  int     // bytes of registered memory in parts
	low, high uintptr // the addresses between which those lie
}

// Reset empties o for a batch of about limit bytes, which bounds its frames too.
func (o *Output) Reset(limit int) {
	clear(o.parts)
	if cap(o.buf) > keepLimit {
		o.buf = nil
	}
	*o = Output{limit: limit, buf: o.buf[:0], parts: o.parts[:0]}
}

// Flat returns all of a new batch if that is one piece, and otherwise nil.
func (o *Output) Flat() []byte {
	if o.borrowed > 0 {
		return nil
	}
	return o.buf
}

// Clear empties a batch of which only Flat was asked.
func (o *Output) Clear() {
	if o.buf = o.buf[:0]; cap(o.buf) > keepLimit || len(o.parts) > 0 {
		o.Reset(o.limit)
	}
}

// SetLimit changes the limit of an empty batch.
func (o *Output) SetLimit(limit int) { o.limit = limit }

// Append adds bytes of the owner's, such as a greeting.
func (o *Output) Append(p []byte) { o.buf = append(o.buf, p...) }

// Borrowed returns how many of the batch's bytes lie in registered memory.
func (o *Output) Borrowed() int { return o.borrowed }

// Parts returns what has still to be sent.
func (o *Output) Parts() [][]byte {
	o.cut()
	return o.parts[o.sent:]
}

// Advance drops n bytes that have been sent, and reports whether that was all.
func (o *Output) Advance(n int) bool {
	for o.cut(); o.sent < len(o.parts); o.sent++ {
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
	spare = o.buf[:0]
	o.Reset(o.limit)
	o.buf = p
	return spare
}

func (o *Output) cut() {
	if o.mark < len(o.buf) {
		o.parts, o.mark = append(o.parts, o.buf[o.mark:]), len(o.buf)
	}
}

func (o *Output) borrow(p []byte) {
	addr := mem.RangeOf(p).Addr
	if o.borrowed == 0 {
		o.low, o.high = addr, addr
	}
	o.cut()
	o.parts, o.borrowed = append(o.parts, p), o.borrowed+len(p)
	o.low, o.high = min(o.low, addr), max(o.high, addr+uintptr(len(p)))
}

// MayBorrow reports whether the batch may refer to memory in r. A nil Output does not.
func (o *Output) MayBorrow(r *mem.Range) bool {
	return o != nil && o.borrowed > 0 && r.Addr < o.high && (o.low < r.Addr || uint64(o.low-r.Addr) < r.Length)
}

// payload returns how much of what is left of a message goes in the next frame.
func (o *Output) payload(left uint32) uint32 { return min(left, uint32(o.limit), framing.MaxPayload) }

// Full reports whether the batch has reached its limit, so that its stream may have more.
func (o *Output) Full() bool {
	return len(o.buf)+o.borrowed >= o.limit || len(o.buf) >= maxCopied || len(o.parts) >= maxParts
}

// frame adds a frame whose payload is the h.Length bytes at h.Offset of a list.
// If a key fails it adds nothing, and says why.
func (o *Output) frame(h *framing.Header, q *QP, list []verbs.SGE, want verbs.Access) error {
	user := &q.user
	size, mark, parts, borrowed := len(o.buf), o.mark, len(o.parts), o.borrowed
	if h.Length >= DirectFrom && q.config.Type == verbs.RC {
		o.pad(h, list)
	}
	o.buf = h.Append(o.buf)
	for sge := range slice(list, h.Offset, h.Length) {
		span, ok := user.Resolve(sge, want)
		var direct []byte
		if sge.Length > copyLimit && !q.wary {
			direct = span.Direct()
		}
		if direct != nil {
			o.borrow(direct)
		} else if ok {
			o.buf, ok = load(o.buf, span, sge.Length)
		}
		if !ok {
			o.buf, o.mark, o.parts, o.borrowed = o.buf[:size], mark, o.parts[:parts], borrowed
			return user.Explain(sge, want)
		}
	}
	return nil
}

// load appends the n bytes of a span to b.
func load(b []byte, span mem.Span, n uint32) ([]byte, bool) {
	start := len(b)
	b = slices.Grow(b, int(n))[:start+int(n)]
	return b, span.Load(b[start:])
}
