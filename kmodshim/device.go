// Package kmodshim plays the part of a device's kernel driver. It numbers the QPs, finds each its
// connections, and judges their peers. Package progress, below it, moves their bytes.
//
// The lock order is Device.mu, and then that of package progress.
//
// It is no promised API, and may change in any release.
package kmodshim

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/notify"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/tally"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/session"
	"github.com/tcpverbs/tcpverbs/link/sockio"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const indexes = 1 << framing.IndexBits

// Event is an asynchronous event. Owner is what its CQ, QP or SRQ was made with,
// or nil for the port.
type Event struct {
	Type  verbs.EventType
	Owner any
}

// Device is one open device: a port of the range, and the QPs behind it.
type Device struct {
	*progress.Engine
	GID    verbs.GID
	Events notify.Queue[Event]

	host         *host.Host
	log          *diag.Logger
	stopWatching func()
	roce         *rocePort // on that wire

	dialling atomic.Int32 // dials that carry completed datagrams

	remotes remotePorts
	desk    shmbind.Desk
	fatal   atomic.Bool // see Dead
	stayed  atomic.Bool // see stayOnTCP

	tcpLinks, localLinks atomic.Uint64 // that have been made
	tallied              tally.Share

	mu         sync.Mutex
	listeners  map[netip.Addr]*greet.Listener // from the first QP on
	slot       int
	index      uint32          // of the last QP number
	reserved   map[uint32]bool // the numbers of XRC's SRQs
	qps        map[uint32]*QP
	totals     totals // of closed QPs
	summarized bool
	closed     bool
	outages    map[*func()]struct{} // what ends each injected one
	atExit     func()
}

// Open returns a device with no QPs. It takes no TCP port yet.
func Open(h *host.Host) (*Device, error) {
	d := &Device{
		GID: verbs.GIDOf(h.Addr), host: h, log: h.Log,
		qps: map[uint32]*QP{}, reserved: map[uint32]bool{}, listeners: map[netip.Addr]*greet.Listener{},
		index: rand.Uint32N(indexes), // a later process will have the same slot
	}
	config := progress.Config{
		Log: h.Log, Checker: h.Checker, CheckEvery: session.CheckInterval(h.Settings.Timeout),
		Overran: func(cq any) { d.Raise(Event{verbs.EventCQErr, cq}) },
	}
	if h.Settings.IO != settings.IOEpoll {
		switch err := sockio.CheckUring(); {
		case err == nil:
			config.Uring = true
		case h.Settings.IO == settings.IOUring:
			return nil, fmt.Errorf("TCPVERBS_IO is uring, which cannot be used here: %w", err)
		default:
			d.log.Infof("using epoll, since io_uring cannot be used here: %v", err)
		}
	}
	if h.Settings.Wire == settings.WireRoCE {
		var err error
		if d.roce, err = d.openRoCE(); err != nil {
			return nil, err
		}
	}
	d.Engine = progress.New(config)
	d.stopWatching = h.Watch(d.portChanged)
	opened.add(d)
	return d, nil
}

// Raise delivers an asynchronous event.
func (d *Device) Raise(e Event) {
	if numbered, ok := e.Owner.(interface{ Num() uint32 }); ok && d.host.Trace != nil {
		d.host.Trace.Notef("event %v of %#x", e.Type, numbered.Num())
	} else {
		d.host.Trace.Notef("event %v", e.Type)
	}
	d.Events.Push(e)
}

// Host returns the device's place on the network.
func (d *Device) Host() *host.Host { return d.host }

// IO names the I/O engine in use.
func (d *Device) IO() settings.IO {
	if d.Uring() {
		return settings.IOUring
	}
	return settings.IOEpoll
}

// loopback returns the address for a QP that is aimed at itself.
func (d *Device) loopback() netip.Addr {
	if d.host.Addr.IsLinkLocalUnicast() && d.host.Addr.Is6() {
		return netip.IPv6Loopback()
	}
	return d.host.Addr
}

// nextQPN returns a free QP number. The caller holds d.mu.
func (d *Device) nextQPN() (uint32, error) {
	if len(d.qps)+len(d.reserved) == host.MaxQP {
		return 0, fault.Limit(syscall.ENOMEM, "the device has its limit of %d QPs", host.MaxQP)
	}
	if d.roce != nil {
		return d.roce.nextQPN(d.qps), nil
	}
	if err := d.claimSlot(); err != nil {
		return 0, err
	}
	for {
		d.index = (d.index + 1) % indexes
		qpn := uint32(d.slot)<<framing.IndexBits | d.index
		if d.index > 1 && d.index < indexes-1 && d.qps[qpn] == nil && !d.reserved[qpn] {
			return qpn, nil
		}
	}
}

func (d *Device) find(qpn uint32) *QP {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[qpn]
}

// answer hands a connection to the QP that its greeting names, or turns it away.
func (d *Device) answer(conn *greet.Conn, theirs framing.Greeting) {
	a := &arrival{Conn: conn, greeting: theirs}
	defer a.close()
	// A dialler waits for a slow answer without limit, but soon gives up on being cut off.
	for start := progress.Now(); !conn.Detachable() && progress.Now()-start < 2*session.Stall; {
		time.Sleep(50 * time.Millisecond)
	}
	reply := framing.Greeting{Kind: theirs.Kind, SrcQPN: theirs.DstQPN, DstQPN: theirs.SrcQPN}
	q := d.find(theirs.DstQPN)
	var taker accepter
	if q != nil && q.kind != unconnected {
		taker, _ = q.transport.(accepter)
	}
	switch {
	case d.host.HeldDown():
		reply.Verdict = framing.NotYet
	case q == nil:
		reply.Verdict = framing.Gone
	case taker == nil || q.kind != theirs.Kind || theirs.Verdict != framing.Offered:
		reply.Verdict = framing.WrongPeer
	default:
		q.claimMemory(a)
		taker.accept(a, &reply)
	}
	if reply.Verdict != framing.Accepted {
		d.log.Debugf("answered %v QP %#x of %v with verdict %d", theirs.Kind, theirs.SrcQPN, conn.Peer().Addr(), reply.Verdict)
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		_ = conn.WriteGreeting(reply)
	}
}

// Withdraw drops the events of an object that has closed.
func (d *Device) Withdraw(owner any) { d.Events.Remove(func(e Event) bool { return e.Owner == owner }) }

// Stats returns a snapshot of every QP, in the order of their numbers.
func (d *Device) Stats() []verbs.QPStats {
	d.mu.Lock()
	qps := maps.Clone(d.qps)
	d.mu.Unlock()
	stats := make([]verbs.QPStats, 0, len(qps))
	for _, qpn := range slices.Sorted(maps.Keys(qps)) {
		stats = append(stats, qps[qpn].Stats())
	}
	return stats
}

// Close closes a device whose QPs and CQs are closed. It waits a moment for
// their last bytes to reach the peers.
func (d *Device) Close() {
	d.await(d.delivered)
	d.stopWatching()
	d.mu.Lock()
	d.stopListening()
	d.closed = true
	d.mu.Unlock()
	d.desk.Close()
	if d.roce != nil {
		d.roce.close()
	}
	d.Events.Close()
	opened.remove(d)
	d.summarize()
}
