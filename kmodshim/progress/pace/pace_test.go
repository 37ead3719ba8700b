package pace

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const µs = time.Microsecond

// caller plays a program in virtual time.
type caller struct {
	Rules
	now Instant
}

func (c *caller) pollEmpty(after time.Duration, armed bool) (starts bool) {
	c.now += after
	c.Poll(c.now)
	return c.Drive(c.now, armed)
}

func (c *caller) post(after time.Duration) (waits bool) {
	c.now += after
	c.Posted(c.now)
	defer c.Took(1)
	return c.Post(1, 64, false) > 0
}

func leased(t *testing.T) *caller {
	c := &caller{now: time.Second}
	for range pollsForLease {
		c.pollEmpty(µs, false)
	}
	require.True(t, c.Leased())
	return c
}

func TestOnlyASpinnerEarnsALease(t *testing.T) {
	c := new(caller)
	for range 100 {
		assert.False(t, c.pollEmpty(2*T, false))
	}
	for range 100 { // arm, drain, sleep
		assert.False(t, c.Arm() || c.pollEmpty(µs, true) || c.pollEmpty(µs, true))
	}
	c = leased(t)
	assert.False(t, c.Absent(c.now+T/2, false, false))
	assert.True(t, c.Absent(c.now+T, false, false))
	assert.True(t, c.Arm())
	c.Waited(true)
	assert.False(t, c.Arm(), "it came back to wait last time")
}

func TestAStreamWhoseCQIsNeverEmptyIsBatchedToo(t *testing.T) {
	c := &caller{now: time.Second}
	for posts := 0; !c.post(µs); posts++ {
		require.Less(t, posts, 2*pollsForLease*longBurst)
		if c.Streaming() {
			c.pollEmpty(0, false)
		}
	}
	assert.False(t, c.Streaming())
}

func TestPostsWaitOnlyForAProgramThatComesBack(t *testing.T) {
	burst := func(c *caller) []bool {
		defer c.pollEmpty(µs, false)
		return []bool{c.post(µs), c.post(µs), c.post(µs)}
	}
	none, rest := []bool{false, false, false}, []bool{false, true, true}
	c := leased(t)
	assert.Equal(t, none, burst(c))
	assert.Equal(t, rest, burst(c))
	assert.Zero(t, c.Post(1, 1, false)+c.Post(2, maxDeferred, false)+c.Post(2, 1, true))

	require.True(t, c.Absent(c.now+T, true, false))
	c.pollEmpty(time.Second, false)
	assert.Equal(t, [][]bool{none, none, rest}, [][]bool{burst(c), burst(c), burst(c)}, "a stall asks for more evidence")
	c.Release()
	assert.Equal(t, none, burst(c), "only during a lease")
}

func TestAcknowledgementsWaitOnlyForAReply(t *testing.T) {
	c := leased(t)
	c.Worked(c.now, true)
	assert.False(t, c.CallerHolds(c.now, c.now, false, false))
	c.post(µs)
	assert.True(t, c.CallerHolds(c.now+µs, c.now, true, false))
	assert.False(t, c.ThreadHolds(c.now, c.now, true), "never while armed")
	assert.True(t, c.ThreadHolds(c.now+T/2, c.now, false))
	assert.False(t, c.CallerHolds(c.now+2*ackGrace, c.now, true, false))

	c.Worked(c.now, true)
	c.post(2 * T)
	assert.False(t, c.ThreadHolds(c.now, c.now, false))
	assert.True(t, c.CallerHolds(c.now+T/2, c.now, false, true), "more input waits")
	assert.False(t, c.CallerHolds(c.now+T, c.now, false, true))
}

func TestWorkNeverWaitsLong(t *testing.T) {
	var l Lease
	var present time.Duration
	for range 100 {
		sleep, slack := l.Next()
		if slack {
			sleep += Slack
		} else {
			assert.LessOrEqual(t, sleep, T+present/4)
		}
		assert.LessOrEqual(t, sleep, 5*time.Millisecond)
		present += sleep
	}
}

func TestSpinningFollowsTheWork(t *testing.T) {
	var s Streak
	at := time.Second
	assert.Equal(t, at, s.Worked(at), "one message earns no spinning")
	assert.Equal(t, at+T+minSpin, s.Worked(at+T))
	for range 1000 {
		at += T
		assert.LessOrEqual(t, s.Worked(at)-at, maxSpin)
	}

	var m Yielding
	m.Yielded(at, at+2*slowYield)
	assert.True(t, m.Allowed(at+2*slowYield))
	m.Yielded(at+3*slowYield, at+5*slowYield)
	assert.Equal(t, []bool{false, true}, []bool{m.Allowed(at + yieldBan), m.Allowed(at + 2*yieldBan)})
}
