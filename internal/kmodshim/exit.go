package kmodshim

import (
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// lingerTime bounds how long a closed connection goes on sending its last bytes.
	lingerTime = 10 * time.Second
	// leaveTime bounds how long closing a device, or exiting, waits for that.
	leaveTime = time.Second
)

// opened is the process's devices.
var opened devices

type devices struct {
	mu  sync.Mutex
	all map[*Device]struct{}
}

func (s *devices) add(d *Device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all == nil {
		s.all = map[*Device]struct{}{}
	}
	s.all[d] = struct{}{}
}

func (s *devices) remove(d *Device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.all, d)
}

func (s *devices) list() []*Device {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.all))
}

// linger closes a socket in the background, after rest and then last, which is plain text.
func (d *Device) linger(fd int, tls *secure.Stream, rest []byte, last [][]byte) {
	if tls == nil {
		rest = append(rest, slices.Concat(last...)...)
	} else {
		rest, _ = tls.Seal(rest, last) // a stream that has failed has nothing more to say
	}
	delivered := tcpbind.Linger(fd, rest, lingerTime)
	d.closing.Add(1)
	go func() {
		<-delivered
		d.closing.Add(-1)
	}()
}

func (d *Device) delivered() bool { return d.closing.Load() == 0 && d.dialling.Load() == 0 }

func (d *Device) await(done func() bool) {
	for start, pause := now(), 50*time.Microsecond; !done() && now()-start < leaveTime; pause = min(2*pause, 10*time.Millisecond) {
		time.Sleep(pause)
	}
}

// Exit sends what every device has held back, for a process that is ending. The
// QPs go on working, since exit handlers may still use them.
func Exit() {
	for _, d := range opened.list() {
		d.exiting.Store(true)
		d.await(func() bool { return d.drained() && d.delivered() })
		d.summarize()
	}
}

// Flush is Exit for a process that may go on after all, as when it calls exec.
func Flush() {
	for _, d := range opened.list() {
		d.await(func() bool { return d.drained() && d.delivered() })
	}
}

// drained flushes, and reports whether the peers have all that they must. Once
// the process has gone, unread input makes the kernel reset rather than send.
func (d *Device) drained() bool {
	drained := true
	d.eachGroup(func(g *group) {
		g.release()
		for _, l := range g.links {
			if l.qp.kind == reliable && l.qp.machine.Outstanding() && l.blocked {
				continue // the program has walked away from those requests
			}
			info, err := tcpbind.ReadInfo(l.fd)
			drained = drained && !l.blocked && (err != nil || info.Unsent == 0 && (info.Unacked == 0 || d.host.IsLocal(l.peer())))
		}
	})
	return drained
}

// Settle sends the acknowledgements that a QP of this process holds, and reads
// those that have come for it. If the peer is leaving it waits, for up to
// leaveTime, for those still on their way: its goodbye is behind the last.
func Settle(gid verbs.GID, qpn uint32, peerLeaves bool) {
	for _, d := range opened.list() {
		if q := d.find(qpn); q != nil && d.GID == gid {
			d.await(func() bool {
				g := q.lock()
				defer g.unlock()
				g.clock()
				if g.poller != nil {
					g.pass(nil, true)
				}
				g.flush(qp.LazyAck)
				return !peerLeaves || q.session.link == nil || !q.machine.InFlight()
			})
		}
	}
}

type totals struct {
	qps int
	verbs.QPStats
}

func (t *totals) add(s *verbs.QPStats) {
	t.SentMessages += s.SentMessages
	t.SentBytes += s.SentBytes
	t.ReceivedMessages += s.ReceivedMessages
	t.ReceivedBytes += s.ReceivedBytes
	t.Reconnects += s.Reconnects
	t.ZeroCopySends += s.ZeroCopySends
}

// summarize logs what a device with QPs has carried, once.
func (d *Device) summarize() {
	open := d.Stats()
	d.mu.Lock()
	t, done := d.totals, d.summarized
	d.summarized = true
	d.mu.Unlock()
	if done || t.qps == 0 {
		return
	}
	for i := range open {
		t.add(&open[i])
	}
	d.log.Infof("summary: pid=%d qps=%d sent_messages=%d sent_bytes=%d received_messages=%d received_bytes=%d reconnects=%d zerocopy_sends=%d io=%s",
		os.Getpid(), t.qps, t.SentMessages, t.SentBytes, t.ReceivedMessages, t.ReceivedBytes, t.Reconnects, t.ZeroCopySends, d.IO())
}
