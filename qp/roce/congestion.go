package roce

import (
	"time"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/qp"
)

// RoCE counts on a fabric that loses nothing, and a socket's buffer is none. This file has what holds a sender back.

const (
	firstWindow, leastWindow, mostWindow = 32, 2, 512

	// cnpEvery is the least time between a QP's congestion notifications, as in DCQCN.
	cnpEvery = 50 * time.Microsecond
	// cnpPause is how long one stops the packets that no window governs. While marks go on, so does the pause.
	cnpPause = 2 * cnpEvery
)

// window bounds the packets that await an answer, with those that our reads have asked for. It moves as TCP Reno's does.
type window struct {
	size, threshold seq
	credit          seq // answers since it last grew
	shrunkAt        seq // it shrinks once for the packets before this
}

func newWindow() window { return window{size: firstWindow, threshold: mostWindow} }

// grow follows the answer to n packets, out of inFlight.
func (w *window) grow(n, inFlight seq) {
	switch {
	case 2*inFlight < w.size: // it has not been tested
	case w.size < w.threshold:
		w.size = min(w.size+n, w.threshold)
	case w.credit+n >= w.size:
		w.size, w.credit = min(w.size+1, mostWindow), 0
	default:
		w.credit += n
	}
}

// shrink follows a sign of congestion while the packets from oldest to end are in flight.
func (w *window) shrink(oldest, end seq) {
	if oldest >= w.shrunkAt {
		w.size = max(w.size/2, leastWindow)
		w.threshold, w.credit, w.shrunkAt = w.size, 0, end
	}
}

// marked follows a train of packets that a router has marked, and takes the first one's opcode.
func (c *Connected) marked(op ibpacket.Opcode, packets int) {
	if op == ibpacket.CNP || op == ibpacket.Ack {
		return
	}
	c.q.Counts[hw.Marked] += uint64(packets)
	if op.IsResponse() { // it is our window that lets those come
		c.window.shrink(c.oldest, c.unsent)
	}
	if now := c.q.Now(); now >= c.cnpFrom {
		c.cnpDue, c.cnpFrom = true, now+cnpEvery
	}
}

// notified obeys a congestion notification.
func (c *Connected) notified() {
	c.Stats.CNPsReceived++
	c.window.shrink(c.oldest, c.unsent)
	if p := &c.pacer; !c.reliable || c.replying() {
		p.due, p.waiting = max(p.due, c.q.Now()+cnpPause), true
		c.setDeadline()
	}
}

// pacer keeps a QP's packets to a rate, or back for a time.
type pacer struct {
	due     time.Duration // when the next may go
	waiting bool          // for that

	// These are of the batch that is being filled.
	rate   uint64
	budget int // in bytes
}

// begin starts a batch. A sleeper's timers are coarse, so a QP may catch up on a little time.
func (p *pacer) begin(q *qp.QP, rate uint64) {
	const credit = 4 * time.Millisecond
	p.rate = rate
	if rate != 0 {
		now := q.Now()
		p.due = max(p.due, now-credit)
		p.budget = int(min((now-p.due).Seconds()*float64(rate)/8, 1<<30))
	}
}

// allows reports whether a batch of that many bytes may have another packet.
func (p *pacer) allows(bytes int) bool { return !p.waiting && (p.rate == 0 || bytes <= p.budget) }

// end charges for the batch, and reports whether a wait begins.
func (p *pacer) end(bytes int) bool {
	if p.rate == 0 || p.waiting {
		return false
	}
	p.due += time.Duration(uint64(bytes) * 8 * uint64(time.Second) / p.rate)
	p.waiting = bytes > p.budget
	return p.waiting
}
