package cm

import (
	"net/netip"
	"time"
)

// docs/rdma-cm.md states these limits.
const (
	// maxMessages is the most that one end ever says: a Request, Ready and
	// Disconnect, or a Reply and a Reject or Disconnect.
	maxMessages = 3
	// maxPayload bounds a frame, with room for messages to grow.
	maxPayload = 1024

	// MaxWaiting bounds the requests that a listener holds for its program, and
	// the streams on a TCP port that have yet to state theirs. One address may
	// take a quarter, so that a flood from it leaves room for others.
	MaxWaiting        = 4096
	maxWaitingPerPeer = MaxWaiting / 4

	// answerLimit is how long the peer's program may take to answer. Linux
	// allows about as long.
	answerLimit = 20 * time.Minute
	// listenGrace is how long a closed port is tried again: qperf announces its
	// port before it listens.
	listenGrace = 200 * time.Millisecond
	// headStart is how long a process has to answer before the dialler looks at
	// other ports too, so that a stopped one hides nobody.
	headStart = time.Second
	// crowdedPatience multiplies the patience while a backlog may be full, or this
	// host is short of something. By default that makes a minute, which is about
	// how long Linux repeats a request.
	crowdedPatience = 6
	// eagerProbes is the pace of keepalives while an answer is awaited: the
	// kernel's quickest. Nudges come before them, at pauses that double.
	eagerProbes           = time.Second
	firstNudge, lastNudge = 100 * time.Millisecond, 400 * time.Millisecond
	// writeLimit is how long a socket may lack room before it is replaced.
	writeLimit = time.Second
	// hangUpGrace is how long the passive end waits for a new stream after the
	// old one was closed, not reset. That nearly always means that the peer's
	// process has ended, but a relay may do it too.
	hangUpGrace = 250 * time.Millisecond
	// timewaitDelay separates Disconnected from TimewaitExit, about as on
	// hardware. Programs that destroy their ID at once never see the second.
	timewaitDelay = 500 * time.Millisecond
)

// quota counts what peers are making us hold.
type quota struct {
	total  int
	byPeer map[netip.Addr]int
}

// take reports whether peer may have one more, and if so counts it.
func (q *quota) take(peer netip.Addr) bool {
	if q.total >= MaxWaiting || q.byPeer[peer] >= maxWaitingPerPeer {
		return false
	}
	if q.byPeer == nil {
		q.byPeer = map[netip.Addr]int{}
	}
	q.total++
	q.byPeer[peer]++
	return true
}

func (q *quota) give(peer netip.Addr) {
	q.total--
	if q.byPeer[peer]--; q.byPeer[peer] == 0 {
		delete(q.byPeer, peer)
	}
}
