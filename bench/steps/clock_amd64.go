package main

import "golang.org/x/sys/unix"

// What the stepped thread's clock charges, in nanoseconds: about what a real core takes.
const instructionTime, syscallTime = 0.4, 2000

func rdtsc() uint64

// A reading is of the time-stamp counter and of each clock of clock_gettime.
type reading struct {
	tsc   uint64
	nanos [unix.CLOCK_BOOTTIME + 1]int64
}

func readClocks() reading {
	r := reading{tsc: rdtsc()}
	for id := range r.nanos {
		var now unix.Timespec
		_ = unix.ClockGettime(int32(id), &now) // Every kernel has these.
		r.nanos[id] = now.Nano()
	}
	return r
}

// A clock goes on from the moment at which a thread was stopped, as fast as the thread is stepped.
type clock struct {
	start        reading
	ticksPerNano float64
	elapsed      float64
}

func newClock(earlier, start reading) clock {
	nanos := start.nanos[unix.CLOCK_MONOTONIC] - earlier.nanos[unix.CLOCK_MONOTONIC]
	return clock{start: start, ticksPerNano: float64(start.tsc-earlier.tsc) / float64(nanos)}
}

func (c *clock) tsc() uint64 { return c.start.tsc + uint64(c.elapsed*c.ticksPerNano) }

// gettime reports false for a clock that measures something other than passing time.
func (c *clock) gettime(id uint32) (unix.Timespec, bool) {
	if int(id) >= len(c.start.nanos) || id == unix.CLOCK_PROCESS_CPUTIME_ID || id == unix.CLOCK_THREAD_CPUTIME_ID {
		return unix.Timespec{}, false
	}
	return unix.NsecToTimespec(c.start.nanos[id] + int64(c.elapsed)), true
}
