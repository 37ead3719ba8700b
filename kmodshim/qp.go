package kmodshim

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/tcpbind"
	"github.com/tcpverbs/tcpverbs/tcpbind/option"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	reliable    = framing.KindRC
	unreliable  = framing.KindUC
	datagram    = framing.KindUD
	unconnected = framing.Kind(0) // a raw packet QP, or a work queue
)

var kinds = map[verbs.QPType]framing.Kind{verbs.RC: reliable, verbs.UC: unreliable, verbs.UD: datagram, verbs.XRCSend: framing.KindXRC, verbs.XRCRecv: framing.KindXRC}

// QP is a queue pair and its connections.
type QP struct {
	progress.QP
	dev     *Device
	num     uint32
	kind    framing.Kind
	ordinal uint32 // among the device's, from 1
	SRQ     any    // what an event of its SRQ names; set before RTR

	// The group's lock guards the rest.
	owners    []any // its handles, of which events name the first
	timer     progress.Timer
	transport transport

	options      tcpbind.Options // the device's, with what was set for this QP
	trafficClass *uint8          // in place of the address vector's

	lastLink verbs.Link
}

// NewQP returns a QP in RESET. It fills in the number, the GIDs and the CQs of config.
func (d *Device) NewQP(config qp.Config, sendCQ, recvCQ *progress.CQ, owner any) (*QP, error) {
	q := &QP{owners: []any{owner}, dev: d, kind: kinds[config.Type], options: d.host.Options()}
	if d.roce != nil && q.kind == framing.KindXRC {
		return nil, errNotOnRoCE("XRC")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var err error
	if q.num, err = d.nextQPN(); err != nil {
		return nil, err
	}
	config.Num, config.Sources, config.SendCQ, config.RecvCQ = q.num, d.SourceGID, sendCQ.Queue(), recvCQ.Queue()
	config.Card = d.host.Card
	if q.Machine, err = qp.New(config, (*qpOwner)(q)); err != nil {
		return nil, err
	}
	q.ordinal = uint32(d.totals.qps + 1)
	if d.probed() {
		q.probe()
	}
	q.transport, q.timer.Func = newTransport(q), (*qpOwner)(q).expire
	if err := d.Add(&q.QP, (*progressOwner)(q), sendCQ, recvCQ); err != nil {
		q.Machine.Close()
		return nil, err
	}
	if d.roce != nil && q.kind != unconnected {
		if err := q.usePackets(); err != nil {
			g := q.Lock()
			defer g.Unlock()
			q.Machine.Close()
			g.Leave(&q.QP)
			return nil, err
		}
	}
	d.qps[q.num] = q
	d.totals.qps++
	return q, nil
}

// Num returns the QP's number.
func (q *QP) Num() uint32 { return q.num }

// NoteFull hears that the send queue has refused a post for want of room.
func (q *QP) NoteFull() { q.With((*qp.QP).NoteFull) }

// With calls f with the state machine, for what needs no I/O.
func (q *QP) With(f func(*qp.QP)) {
	defer q.Lock().Unlock()
	f(q.Machine)
}

// Modify changes the QP's state and attributes, or on an error nothing.
func (q *QP) Modify(attr verbs.QPAttr, mask verbs.QPAttrMask) error {
	q.finishCopies()
	g := q.Lock()
	defer g.UnlockAndWait()
	if q.Closed {
		return fault.ErrClosed
	}
	// What was posted before the change goes before it, and may fail the QP.
	g.Clock()
	g.Flush(link.Frames)
	g.Finish()
	if q.dev.roce != nil { // programs ask for as many as their peer's card takes, and fewer will do
		attr.MaxRdAtomic = min(attr.MaxRdAtomic, framing.MaxReads)
	}
	if mask&verbs.AttrAH != 0 && !attr.AH.Global {
		attr.AH.SGIDIndex = q.dev.host.FirstIndex()
	}
	next, err := q.Machine.Check(attr, mask)
	if err != nil {
		return err
	}
	if p, ok := q.transport.(*packets); ok && mask&verbs.AttrPathMTU != 0 {
		if err := p.checkPath(next.PathMTU); err != nil {
			return err
		}
	}
	if mask&(verbs.AttrRateLimit|verbs.AttrAH) != 0 {
		if err := q.tune(&next); err != nil {
			return err
		}
	}
	switch from := q.Machine.State(); {
	case next.State == verbs.StateReset:
		q.end(g)
	case next.State == verbs.StateRTR && from == verbs.StateInit:
		defer q.transport.begin()
	}
	q.Machine.Apply(next)
	if mask&verbs.AttrRateLimit != 0 {
		q.dropUnfit(g)
	}
	q.transport.kick(g)
	g.Flush(link.Frames)
	return nil
}

// socketOptions returns the options for the QP's sockets under the given attributes.
func (q *QP) socketOptions(attr *verbs.QPAttr) tcpbind.Options {
	o := q.options
	o.TrafficClass, o.Priority = attr.AH.TrafficClass, attr.AH.SL
	if q.trafficClass != nil {
		o.TrafficClass = *q.trafficClass
	}
	if attr.RateLimit != 0 {
		o.Rate = 1000 * uint64(attr.RateLimit)
	}
	return o
}

// rate returns the QP's pacing limit in bits a second, or 0.
func (q *QP) rate() uint64 {
	if limit := q.Machine.Attr().RateLimit; limit != 0 {
		return 1000 * uint64(limit)
	}
	return q.options.Rate
}

func (q *QP) currentOptions() tcpbind.Options { return q.socketOptions(new(q.Machine.Query())) }

func (q *QP) tune(attr *verbs.QPAttr) (err error) {
	o := q.socketOptions(attr)
	for l := range q.transport.connections {
		err = errors.Join(err, l.tune(o))
	}
	return err
}

// Tune changes the options of the QP's sockets, present and future.
func (q *QP) Tune(change func(o *tcpbind.Options)) error {
	return q.retune(func() { change(&q.options) })
}

// SetTrafficClass overrides the traffic class of the QP's address vector.
func (q *QP) SetTrafficClass(class uint8) error { return q.retune(func() { q.trafficClass = &class }) }

func (q *QP) retune(change func()) error {
	g := q.Lock()
	defer g.Unlock()
	if q.Closed {
		return fault.ErrClosed
	}
	defer q.dropUnfit(g)
	options, class, attr := q.options, q.trafficClass, q.Machine.Query()
	change()
	err := q.tune(&attr)
	if q.dev.roce != nil && (q.options.CC != "" || q.options.Multipath) {
		err = errNotOnRoCE("a control of TCP's")
	}
	if err != nil {
		q.options, q.trafficClass = options, class
		_ = q.tune(&attr)
	}
	return err
}

// Stats returns a snapshot of the QP and one of its connections.
func (q *QP) Stats() verbs.QPStats {
	defer q.Lock().Unlock()
	s := q.counters()
	for l := range q.transport.connections {
		s.Connections++
		if s.Connections > 1 && s.Link != l.kind() {
			s.Link = verbs.LinkBoth
		} else if s.Connections == 1 {
			s.Link = l.kind()
		}
		if l.local != nil || s.TCP != (verbs.TCPStats{}) {
			continue
		}
		if info, err := tcpbind.ReadInfo(l.fd); err == nil {
			s.TCP = verbs.TCPStats{
				RTT: info.RTT, Window: info.Window, Retransmits: info.Retransmits, CongestionControl: info.CC, Multipath: info.Multipath,
			}
		}
		if with, ok := l.Link.(*option.Link); ok {
			s.TCP.NoOptionRoom = with.NoRoom()
		}
	}
	return s
}

func (q *QP) counters() verbs.QPStats {
	s := q.Machine.Stats()
	s.Link, s.ZeroCopySends = q.lastLink, q.ZeroCopySends
	q.transport.count(&s)
	return s
}

// OwnerOf returns a handle of the QP that has a number, or nil.
func (d *Device) OwnerOf(qpn uint32) any {
	q := d.find(qpn)
	if q == nil {
		return nil
	}
	defer q.Lock().Unlock()
	return q.owners[0]
}

// AddOwner gives the QP another handle.
func (q *QP) AddOwner(owner any) {
	defer q.Lock().Unlock()
	q.owners = append(q.owners, owner)
}

// Close withdraws a handle's events. After the last, it says goodbye to the peer and withdraws the
// QP's completions, and its memory is not touched again.
func (q *QP) Close(owner any) {
	d := q.dev
	defer d.Withdraw(owner)
	q.finishCopies()
	d.mu.Lock()
	defer d.mu.Unlock()
	g := q.Lock()
	defer g.UnlockAndWait()
	if len(q.owners) > 1 {
		q.owners = slices.DeleteFunc(q.owners, func(o any) bool { return o == owner })
		return
	}
	q.hurry(g, "the QP is destroyed")
	g.Flush(link.Frames)
	q.end(g)
	d.totals.add(q)
	q.transport.close(g)
	q.Machine.Reset()
	q.Machine.Close()
	q.Closed = true
	g.StopTimer(&q.timer)
	g.Finish()
	g.Leave(&q.QP)
	delete(d.qps, q.num)
}

func (q *QP) String() string {
	if q.kind == unconnected {
		return fmt.Sprintf("%v QP %#x", verbs.RawPacket, q.num)
	}
	if gid, qpn := q.Machine.Peer(); gid != (verbs.GID{}) {
		return fmt.Sprintf("%v QP %#x to %v QP %#x", q.kind, q.num, gid, qpn)
	}
	return fmt.Sprintf("%v QP %#x", q.kind, q.num)
}
