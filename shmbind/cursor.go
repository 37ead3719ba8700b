package shmbind

import "github.com/tcpverbs/tcpverbs/qp/mem"

// A part of longPart bytes is worth a record of its own, in which it lies as far into a cache line as it does at its source.
const longPart = 8 << 10

func intoLine(p []byte) int { return int(mem.RangeOf(p).Addr % cacheLine) }

// cursor is a place in a list of parts, none empty.
type cursor struct {
	parts  [][]byte
	offset int // in the first
}

func (c *cursor) done() bool { return len(c.parts) == 0 }

func (c *cursor) front() []byte { return c.parts[0][c.offset:] }

func (c *cursor) skip(n int) {
	for c.offset += n; !c.done() && c.offset >= len(c.parts[0]); c.parts = c.parts[1:] {
		c.offset -= len(c.parts[0])
	}
}

// gap returns how much of a record to leave out after its header, for the sake of a long part that comes first or second.
func (c *cursor) gap() uint64 {
	long, before := c.front(), headerSize
	if len(long) < longPart && len(c.parts) > 1 {
		long, before = c.parts[1], before+len(long)
	}
	if len(long) < longPart {
		return 0
	}
	return uint64(intoLine(long)-before) % cacheLine
}

// read fills the start of p, which follows the gap. It stops before a long part that needs another.
func (c *cursor) read(p []byte, lines *copier) (n int) {
	for n < len(p) && !c.done() {
		to, from := p[n:], c.front()
		from = from[:min(len(from), len(to))]
		switch {
		case len(from) < longPart:
			copy(to, from)
		case intoLine(to) != intoLine(from):
			return n
		default:
			start, end := -intoLine(from)&(cacheLine-1), len(from)-(intoLine(from)+len(from))%cacheLine
			copy(to, from[:start])
			lines.copy(to[start:end], from[start:end])
			copy(to[end:], from[end:])
		}
		c.skip(len(from))
		n += len(from)
	}
	return n
}
