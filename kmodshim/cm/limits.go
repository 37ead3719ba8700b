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

	// MaxWaiting bounds the requests that a listener holds for its program, and
	// the streams on a TCP port that have yet to state theirs. One address may
	// Take a quarter, so that a flood from it leaves room for others.
	MaxWaiting        = 4096
	maxWaitingPerPeer = MaxWaiting / 4

	// answerLimit is how long the peer's program may take to answer. Linux
	// allows about as long.
	answerLimit = 20 * time.Minute
	// timewaitDelay separates Disconnected from TimewaitExit, about as on
	// hardware. Programs that destroy their ID at once never see the second.
	timewaitDelay = 500 * time.Millisecond
)

// Quota counts what peers are making us hold.
type Quota struct {
	total  int
	byPeer map[netip.Addr]int
}

// Take reports whether peer may have one more, and if so counts it.
func (q *Quota) Take(peer netip.Addr) bool {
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

// Give undoes a Take.
func (q *Quota) Give(peer netip.Addr) {
	q.total--
	q.byPeer[peer]--
	if q.byPeer[peer] == 0 {
		delete(q.byPeer, peer)
	}
}
