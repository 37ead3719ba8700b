package loss

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	us, ms        = time.Microsecond, time.Millisecond
	delayedAck    = 40 * ms
	kernelTimeout = 200 * ms
	mostRounds    = 6
)

// end is a requester in virtual time, with a model of its kernel and its timer.
type end struct {
	*Watch
	now, timer Instant
	kernel     Flight
	answers    uint64

	probes, starts, reads int
}

func newEnd(b *Budget, rtt time.Duration) *end {
	e := &end{now: time.Hour, kernel: Flight{RTT: rtt}}
	e.Watch = NewWatch(b, func() Flight {
		e.reads++
		return e.kernel
	})
	e.Asks = true
	return e
}

func (e *end) start(needed bool) {
	if needed {
		e.timer = e.Start(e.now)
		e.starts++
	}
}

// look runs the timer if it is due by then, and reports whether it was.
func (e *end) look(by Instant, awaiting bool) (ran, probed bool) {
	if e.timer == 0 || e.timer > by {
		e.now = by
		return false, false
	}
	e.now = e.timer
	probes, next := e.Look(e.now, awaiting, e.answers)
	e.probes, e.timer = e.probes+probes, next
	return true, probes > 0
}

func (e *end) pass(d time.Duration, awaiting bool) {
	for ran, until := true, e.now+d; ran; {
		ran, _ = e.look(until, awaiting)
	}
}

// call makes a request whose answer takes that long, and returns how long it did take.
// A lost one is repaired a round trip after a probe, or else by the kernel's timer, which leaves no sign.
func (e *end) call(answer time.Duration, lost bool) time.Duration {
	began := e.now
	e.start(e.Sent(e.now))
	for ran, probed := lost, false; ran && !probed; {
		e.kernel.Unacked = 1
		if ran, probed = e.look(began+kernelTimeout, true); probed {
			e.pass(e.kernel.RTT, true)
			e.kernel.Losses++
		}
	}
	e.kernel.Unacked = 1
	e.pass(min(answer, delayedAck), true)
	e.kernel.Unacked = 0
	e.pass(answer-min(answer, delayedAck), true)
	e.answers++
	e.Heard(e.now)
	return e.now - began
}

func eachSeed(t *testing.T, test func(t *testing.T, random *rand.Rand, rtt time.Duration)) {
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		if test(t, random, 8*us<<random.IntN(10)); t.Failed() {
			t.Fatal("seed", seed)
		}
	}
}

func TestALossCostsAFewRoundTripsAndOneProbe(t *testing.T) {
	eachSeed(t, func(t *testing.T, random *rand.Rand, rtt time.Duration) {
		e, percent := newEnd(new(Budget), rtt), 1+random.IntN(10)
		var stalls []time.Duration
		for range 5000 {
			lost := random.IntN(100) < percent
			if took := e.call(rtt+time.Duration(random.Int64N(int64(rtt/2))), lost); lost {
				stalls = append(stalls, took)
			}
		}
		slices.Sort(stalls)
		assert.Less(t, stalls[len(stalls)*9/10], minWait+15*rtt)
		assert.Equal(t, len(stalls), e.probes)
	})
}

// The peer is slow in any manner: always, now and then, or by turns. Calls may be far apart.
func TestACleanPathGetsUnderOnePercentMorePackets(t *testing.T) {
	eachSeed(t, func(t *testing.T, random *rand.Rand, rtt time.Duration) {
		const calls = 10_000
		e, oneIn, slow, idle := newEnd(new(Budget), rtt), 1<<random.IntN(10), rtt<<random.IntN(12), us<<random.IntN(20)
		for range calls {
			answer := rtt
			if random.IntN(oneIn) == 0 {
				answer += time.Duration(random.Int64N(int64(slow)))
			}
			e.call(answer, false)
			e.pass(idle, false)
		}
		assert.Less(t, 6*(e.probes-firstProbes), 2*calls/100)
	})
}

func TestPromptAnswersCostNoTimerAndNoQuestionToTheKernel(t *testing.T) {
	e := newEnd(new(Budget), 10*us)
	for range 10_000 {
		e.call(10*us, false)
	}
	assert.Equal(t, []int{1, 1, 0}, []int{e.starts, e.reads, e.probes})
	e.pass(time.Second, false)
	assert.Zero(t, e.timer)
}

func TestAStoppedPeerDrawsFewProbesFromOneConnectionOrThousands(t *testing.T) {
	var budget Budget
	budget.earn(1 << 30)
	total := 0
	for range 5000 {
		e := newEnd(&budget, 10*us)
		e.call(time.Minute, false)
		require.LessOrEqual(t, e.probes, mostRounds)
		require.Zero(t, e.timer)
		total += e.probes
	}
	assert.Equal(t, maxSaved+5000/sendsPerProbe, total)
}

func TestASpentBudgetComesBackAtTheFirstLoss(t *testing.T) {
	var budget Budget
	for budget.spend() {
	}
	e := newEnd(&budget, 10*us)
	assert.Less(t, e.call(10*us, true), kernelTimeout)
	assert.Less(t, e.call(10*us, true), 5*ms)
}

// Each hears the other's probes, and the answers to its own, but no request completes.
func TestInputThatIsNoAnswerDoesNotRenewTheProbes(t *testing.T) {
	e := newEnd(new(Budget), 10*us)
	e.start(e.Sent(e.now))
	for pause := us; pause < time.Minute; pause += pause / 8 {
		e.pass(pause, true)
		e.start(e.Heard(e.now))
	}
	assert.Positive(t, e.probes)
	assert.LessOrEqual(t, e.probes, mostRounds)
}

func TestWhatTheKernelSaysDecides(t *testing.T) {
	for _, c := range []struct {
		kernel         Flight
		asks           bool
		probes, answer int
	}{
		{Flight{Unacked: 1}, false, 1, 1},
		{Flight{Unacked: 40}, false, 2, 2},
		{Flight{}, true, 1, 0},
		{Flight{}, false, 0, 0},
		{Flight{Unacked: 1, Unsent: true}, true, 0, 0},
		{Flight{Unacked: 1, Unread: true}, true, 0, 1},
	} {
		e := newEnd(new(Budget), 10*us)
		e.kernel, e.Asks = c.kernel, c.asks
		e.start(e.Sent(e.now))
		e.look(e.timer, true)
		assert.Equal(t, []int{c.probes, c.answer}, []int{e.probes, e.Answer()}, "%+v", c)
	}
}
