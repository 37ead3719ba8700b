package shmbind

import "time"

// A copier chooses how long parts go into a ring. Between cores that share no cache, taking each line back from the
// reader is several times as slow as going through memory. Between others it is twice as fast, although the writer's own
// times are then alike. Threads move, so it keeps timing both ways.
type copier struct {
	copies uint32
	lead   int8    // of the trials that streaming has won, over those that it has lost
	last   float32 // the time for each byte of the trial's first copy
}

const (
	// A trial is two copies, one each way.
	trialEvery = 64
	mostLead   = 3
)

func (c *copier) copy(to, from []byte) {
	c.copies++
	switch turn := c.copies % trialEvery; {
	case turn == 1:
		c.last = timed(copyLines, to, from)
	case turn == 2:
		c.score(c.last > 2*timed(streamLines, to, from))
	case c.lead > 0:
		streamLines(to, from)
	default:
		copyLines(to, from)
	}
}

func (c *copier) score(streamingWins bool) {
	if streamingWins {
		c.lead = min(c.lead+1, mostLead)
	} else {
		c.lead = max(c.lead-1, 1-mostLead)
	}
}

func timed(way func(to, from []byte), to, from []byte) float32 {
	start := time.Now()
	way(to, from)
	return float32(time.Since(start)) / float32(len(from))
}
