// Package congestion tells a congested path from a dead host. One connection cannot: among thousands
// that start at once, a few lose every packet for many seconds. But others then get through after
// losses of their own, so the process's connections pool that news here, by host.
//
// Connections that lose nothing say nothing, so a filtered port is still found out in the usual time.
package congestion

import (
	"math"
	"net/netip"
	"sync"
	"time"
)

const (
	// Factor multiplies a time limit while the path is congested.
	Factor = 6
	// Slow is how long an answer must take to show loss or a long queue. It is more
	// than TCP's shortest retransmission wait and the time between two checks of a link.
	Slow = 500 * time.Millisecond

	maxHosts = 1 << 14
)

var hosts = struct {
	sync.Mutex
	slowAnswer map[netip.Addr]time.Time // the latest
}{slowAnswer: map[netip.Addr]time.Time{}}

// Answered says that a connection has just heard from a host, after waiting for that long.
func Answered(host netip.Addr, waited time.Duration) {
	if waited < Slow {
		return
	}
	hosts.Lock()
	defer hosts.Unlock()
	if len(hosts.slowAnswer) == maxHosts {
		clear(hosts.slowAnswer) // a path that is still congested soon says so again
	}
	hosts.slowAnswer[host] = time.Now()
}

// Stretch returns how long a host may be silent on one connection: limit, or Factor times that if
// it has been slow to answer within the last limit. So one that has gone gets no more than limit.
func Stretch(host netip.Addr, limit time.Duration) time.Duration {
	hosts.Lock()
	defer hosts.Unlock()
	if at, ok := hosts.slowAnswer[host]; ok && time.Since(at) <= limit {
		return max(limit, Factor*limit) // which may overflow
	}
	return limit
}

// AfterFunc calls f once the stretched limit has passed, and tells it how late the process was in
// getting there. Stopping the timer may not prevent that call.
func AfterFunc(host netip.Addr, limit time.Duration, f func(late time.Duration)) *time.Timer {
	var timer *time.Timer
	start := time.Now()
	due := start.Add(limit)
	timer = time.AfterFunc(math.MaxInt64, func() {
		if time.Since(start) >= Stretch(host, limit) {
			f(time.Since(due))
			return
		}
		due = time.Now().Add(Slow)
		timer.Reset(Slow)
	})
	timer.Reset(limit) // only now that its function can see it
	return timer
}
