package roce

import (
	"fmt"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file decides when silence means loss, and when it means that the peer has gone.

const (
	// leastWait lets a peer that is a process be off its core for a while.
	leastWait = 8 * time.Millisecond
	// Waits double, up to mostWait.
	mostWait = 500 * time.Millisecond
)

// timer is set once for many packets. When it goes off it asks whether any has been answered, so
// the usual packet reads no clock.
type timer struct {
	at       time.Duration // or 0
	wait     time.Duration // which ends then
	answered bool          // since it was set
	graced   bool          // the wait has been made longer, once
	silence  time.Duration // the sum of the waits with no answer. Time for which this process was stopped is not in it.
	backoff  time.Duration // the least wait, until a round trip has been measured again

	roundTrip   time.Duration
	wantsSample bool
	sampleEnd   seq // the answer to the packet before this ends a measurement, unless it is 0
	sampleFrom  time.Duration
}

// timeout returns the QP's, or 0 for none.
func (c *Connected) timeout() time.Duration {
	if code := c.q.Attr().Timeout; code != 0 {
		return max(4096*time.Nanosecond<<code, leastWait)
	}
	return 0
}

// patience returns the silence at which a request fails, or 0 for never.
func (c *Connected) patience() time.Duration {
	if timeout := c.timeout(); timeout != 0 {
		return max(c.port.Patience(), timeout*time.Duration(c.q.Attr().RetryCount+1))
	}
	return 0
}

// arm starts a wait. That is shorter than the QP's timeout on a quick path: programs choose theirs, often
// of seconds, for a fabric that loses nothing.
func (c *Connected) arm(now time.Duration) {
	t := &c.timer
	t.wait = 4 * t.roundTrip
	if timeout := c.timeout(); timeout != 0 {
		t.wait = min(t.wait, timeout)
	}
	t.wait = max(t.wait, leastWait, t.backoff)
	if patience := c.patience(); patience > t.silence {
		t.wait = min(t.wait, patience-t.silence)
	}
	t.at, t.answered, t.graced, t.wantsSample = now+t.wait, false, false, t.sampleEnd == 0
	c.setDeadline()
}

// timeSent follows a packet, if the timer is not set or wants a sample.
func (c *Connected) timeSent(packet seq, drawsAnswer bool) {
	t := &c.timer
	if t.at == 0 {
		c.arm(c.q.Now())
	}
	if t.wantsSample && drawsAnswer && packet >= c.unsent { // or else nobody can tell which copy is answered
		t.wantsSample, t.sampleEnd, t.sampleFrom = false, packet+1, c.q.Now()
	}
}

// timeAnswered follows a move of the oldest packet.
func (c *Connected) timeAnswered() {
	t := &c.timer
	t.answered, t.silence = true, 0
	if t.sampleEnd == 0 || c.oldest < t.sampleEnd {
		return
	}
	now := c.q.Now()
	sample := now - t.sampleFrom
	t.roundTrip, t.sampleEnd = max(sample/2, (3*t.roundTrip+sample)/4), 0
	if t.backoff != 0 {
		t.backoff = 0
		c.arm(now)
	}
}

// postpone waits out an RNR NAK.
func (c *Connected) postpone(wait time.Duration) {
	c.postponed, c.timer.silence, c.timer.at = true, 0, c.q.Now()+wait
	c.setDeadline()
}

// resume ends that wait.
func (c *Connected) resume() {
	c.postponed = false
	c.arm(c.q.Now())
}

func (c *Connected) timedOut(now time.Duration) {
	t := &c.timer
	switch {
	case c.oldest == c.unsent:
		t.at = 0
		return
	case c.postponed, t.answered, c.next == c.oldest: // in the last case the pacer holds it back
		c.resume()
		return
	}
	if !t.graced && c.port.Unread() { // it may be this side that has been off its core
		t.at, t.graced = now+leastWait, true
		return
	}
	c.Stats.Timeouts++
	t.silence += t.wait
	if patience := c.patience(); patience != 0 && t.silence >= patience {
		c.q.Requester.Fail(verbs.RetryExcErr, c.explainSilence())
		return
	}
	c.window.shrink(c.oldest, c.unsent)
	c.window.size, t.backoff = 1, min(2*t.wait, mostWait)
	c.goBack()
	c.arm(now)
}

func (c *Connected) explainSilence() error {
	why := fmt.Sprintf("the peer has not answered for %v", c.timer.silence.Round(time.Millisecond))
	switch {
	case !c.heard:
		why += ", nor ever: its QP must be in RTR, UDP port 4791 open, and its wire RoCE too, which for tcpverbs takes --wire roce"
	case c.oldest == 0:
		why += "; its rq_psn must be this QP's sq_psn"
	}
	return fault.New(syscall.ETIMEDOUT, "%s", why)
}
