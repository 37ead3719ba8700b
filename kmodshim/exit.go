package kmodshim

import (
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/gsi"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// leaveTime bounds how long closing a device, or exiting, waits for its last bytes to be delivered.
const leaveTime = time.Second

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

func (d *Device) delivered() bool { return !d.Closing() && d.dialling.Load() == 0 }

func (d *Device) await(done func() bool) {
	for start, pause := progress.Now(), 50*time.Microsecond; !done() && progress.Now()-start < leaveTime; pause = min(2*pause, 10*time.Millisecond) {
		time.Sleep(pause)
	}
}

// Exit sends what every device has held back, for a process that is ending. The
// QPs go on working, since exit handlers may still use them.
func Exit() {
	for _, d := range opened.list() {
		d.hurry("the process exits")
		d.StopHolding()
		d.await(d.flushed)
		d.summarize()
		d.mu.Lock()
		last := d.atExit
		d.atExit = nil
		d.mu.Unlock()
		if last != nil {
			last()
		}
	}
	gsi.Exit()
}

// AtExit has f called if the process ends with the device open.
func (d *Device) AtExit(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.atExit = f
}

// Flush is Exit for a process that may go on after all, as when it calls exec.
func Flush() {
	for _, d := range opened.list() {
		d.hurry("")
		d.await(d.flushed)
		d.tallyTraffic()
	}
}

func (d *Device) flushed() bool { return d.drained() && d.delivered() }

// drained flushes, and reports whether the peers have all that they must. Once
// the process has gone, unread input makes the kernel reset rather than send.
func (d *Device) drained() bool {
	return d.Drain(func(l *progress.Conn) bool {
		if l.Blocked() { // the program has walked away from reliable requests that are outstanding
			return l.QP.Machine.Type() == verbs.RC && l.QP.Machine.Requester.Outstanding()
		}
		if _, local := l.Link.(*shmbind.Link); local {
			return true
		}
		info, err := tcpbind.ReadInfo(l.Link.FD())
		return err != nil || info.Unsent == 0 && (info.Unacked == 0 || d.host.IsLocal(tcpbind.PeerAddr(l.Link.FD()).Addr()))
	})
}

// Quiesce returns once no device will touch r through a key that was removed before the call.
func Quiesce(r *mem.Range) {
	for _, d := range opened.list() {
		d.Quiesce(r)
	}
}

type totals struct {
	qps int
	verbs.QPStats
	counts hw.Counts
}

// add adds a QP, under its lock.
func (t *totals) add(q *QP) {
	s := q.counters()
	t.counts.Add(&q.Machine.Counts)
	t.counts.Add(&hw.Counts{hw.AckTimeouts: s.RoCE.Timeouts, hw.CNPsSent: s.RoCE.CNPsSent, hw.CNPsHandled: s.RoCE.CNPsReceived})
	t.SentMessages += s.SentMessages
	t.SentBytes += s.SentBytes
	t.ReceivedMessages += s.ReceivedMessages
	t.ReceivedBytes += s.ReceivedBytes
	t.Reconnects += s.Reconnects
	t.ZeroCopySends += s.ZeroCopySends
}

// Traffic returns what the device has carried, unless that has gone into its address's ledger.
func (d *Device) Traffic() stat.Traffic {
	t, retired := d.total(false)
	if retired {
		return stat.Traffic{}
	}
	return t.traffic()
}

func (t *totals) traffic() stat.Traffic {
	return stat.Traffic{
		SentMessages: t.SentMessages, SentBytes: t.SentBytes, ReceivedMessages: t.ReceivedMessages, ReceivedBytes: t.ReceivedBytes, HW: t.counts,
	}
}

// total adds up the device's QPs, and reports whether an earlier call was the final one.
func (d *Device) total(final bool) (t totals, retired bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	t, retired = d.totals, d.summarized
	d.summarized = retired || final
	for _, q := range d.qps {
		g := q.Lock()
		t.add(q)
		if final {
			q.Machine.TracePosts()
		}
		g.Unlock()
	}
	return t, retired
}

// summarize logs what a device with QPs has carried, once.
func (d *Device) summarize() {
	d.tallyTraffic()
	t, done := d.total(true)
	if done || t.qps == 0 {
		return
	}
	stat.Retire(stat.Label(d.host.Name, d.host.Addr.String()), t.traffic(), d.host.Card != nil)
	d.log.Infof("summary: pid=%d qps=%d sent_messages=%d sent_bytes=%d received_messages=%d received_bytes=%d reconnects=%d zerocopy_sends=%d io=%s tcp_links=%d shm_links=%d",
		os.Getpid(), t.qps, t.SentMessages, t.SentBytes, t.ReceivedMessages, t.ReceivedBytes, t.Reconnects, t.ZeroCopySends, d.IO(),
		d.tcpLinks.Load(), d.localLinks.Load())
}
