package shmbind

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

// read fills the start of p. With lending, it stops before a later part that is long enough to lend.
func (c *cursor) read(p []byte, lending bool) (n int) {
	for n < len(p) && !c.done() && (!lending || n == 0 || len(c.front()) < LendFrom) {
		copied := copy(p[n:], c.front())
		c.skip(copied)
		n += copied
	}
	return n
}
