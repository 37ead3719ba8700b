package provider

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/raw"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const minRNRTimer = 12 // 0.64 ms

// QP is a queue pair.
type QP struct {
	object
	tag
	shim           *kmodshim.QP
	typ            verbs.QPType
	granted        verbs.QPCap
	psn            uint32
	hashes         bool
	sendCQ, recvCQ *CQ
	attached       int // to multicast groups; guarded by Device.mu

	// These are for a Blocking.
	domain      *mem.Domain
	standsAlone bool // it was given no CQ or SRQ
	driven      atomic.Uint32
	afterClose  func() // or nil; guarded by Device.mu
}

// QPInitAttr describes a QP to create. The zero value is an RC queue pair with
// CQs of its own.
type QPInitAttr struct {
	Type verbs.QPType
	// Cap, if all zero, is 128 requests each way, of 4 elements or 64 inline bytes.
	Cap verbs.QPCap
	// SendCQ and RecvCQ may be one CQ. For each that is nil, the QP gets one
	// that it cannot overrun, which closes with it.
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ // where it takes its receives, if not from a queue of its own
	SignalAll      bool // treat every send request as verbs.SendSignaled

	// These are for verbs.RawPacket, which needs CAP_NET_RAW.
	MaxTSOHeader uint32
	StripVLAN    bool // move each received frame's tag to WC.VLAN
}

// CreateQP returns a QP in RESET.
func (pd *PD) CreateQP(attr QPInitAttr) (_ *QP, err error) {
	d := pd.dev
	depth, elements := uint32(min(128, d.limit(like.MaxQPWR))), uint32(min(4, d.limit(like.MaxSGE)))
	config := qp.Config{
		Type: cmp.Or(attr.Type, verbs.RC), SignalAll: attr.SignalAll, Domain: pd.domain, MaxTSOHeader: attr.MaxTSOHeader, StripVLAN: attr.StripVLAN,
		Cap: cmp.Or(attr.Cap, verbs.QPCap{MaxSendWR: depth, MaxRecvWR: depth, MaxSendSGE: elements, MaxRecvSGE: elements}),
	}
	if attr.Type == verbs.XRCSend { // it has no receives
		attr.RecvCQ, attr.SRQ = attr.SendCQ, nil
	}
	var own []*CQ
	for _, c := range []**CQ{&attr.SendCQ, &attr.RecvCQ} {
		if *c == nil && err == nil {
			if *c, err = d.CreateCQ(min(qp.MaxWR, d.limit(like.MaxCQE))); err == nil {
				own = append(own, *c)
			}
		}
	}
	q := &QP{typ: config.Type, psn: rand.Uint32N(1 << 24), sendCQ: attr.SendCQ, recvCQ: attr.RecvCQ}
	q.domain, q.standsAlone = pd.domain, len(own) == 2 && attr.SRQ == nil
	if err == nil {
		uses := []*object{&pd.object, &attr.SendCQ.object, &attr.RecvCQ.object}
		if attr.SRQ != nil {
			config.SRQ, uses = attr.SRQ.queue, append(uses, &attr.SRQ.object)
		}
		q.describe = func() string {
			return fmt.Sprintf("qp_type=%v cap=%+v sq_sig_all=%t", config.Type, config.Cap, config.SignalAll)
		}
		err = d.create(&q.object, kindQP, uses, func() (_ func() error, err error) {
			if err = q.build(config, attr.SendCQ, attr.RecvCQ, nil); err == nil {
				q.shim.SRQ = attr.SRQ
			}
			return func() error { return q.destroy(own) }, err
		})
	}
	if err != nil {
		for _, c := range own {
			_ = c.Close()
		}
		return nil, err
	}
	q.shim.With(func(m *qp.QP) { q.granted = m.Cap() })
	return q, nil
}

func (q *QP) build(config qp.Config, sendCQ, recvCQ *CQ, spread *raw.Spread) (err error) {
	if sendCQ.taken.Load() || recvCQ.taken.Load() {
		return fault.Invalid("the CQ belongs to a QP that is driven by blocking calls")
	}
	if q.shim, err = q.dev.shim.NewQP(config, sendCQ.shim, recvCQ.shim, q); err != nil {
		return err
	}
	q.qpn = q.shim.Num()
	if config.Type == verbs.RawPacket {
		if err = q.shim.OpenPort(spread); err != nil {
			q.shim.Close(q)
		}
	}
	return err
}

func (q *QP) destroy(own []*CQ) error {
	if q.attached > 0 && !q.dev.closed {
		return fault.New(syscall.EBUSY, "the QP is still attached to a multicast group")
	}
	q.shim.Close(q)
	if q.afterClose != nil {
		q.afterClose()
	}
	q.use()
	for _, c := range own {
		_ = c.closeLocked() // unless the program has given it to another QP
	}
	return nil
}

// Close closes a QP that has no flow or multicast group, and drops its work and
// completions. Once it returns, their memory is never touched again.
func (q *QP) Close() error { return q.close() }

// Num returns the QP's number.
func (q *QP) Num() uint32 { return q.shim.Num() }

// Type returns the QP's transport.
func (q *QP) Type() verbs.QPType { return q.typ }

// Cap returns the sizes that were granted, which are at least those asked for.
func (q *QP) Cap() verbs.QPCap { return q.granted }

// SendCQ returns the CQ of the send queue.
func (q *QP) SendCQ() *CQ { return q.sendCQ }

// RecvCQ returns the CQ of the receives.
func (q *QP) RecvCQ() *CQ { return q.recvCQ }

// PostSend posts send requests. An error is a *PostError.
func (q *QP) PostSend(wrs ...verbs.SendWR) error {
	if !q.posting() {
		return posted(0, errIsBlocking)
	}
	return posted(q.shim.PostSend(wrs))
}

// PostRecv posts receives, from INIT on. An error is a *PostError.
func (q *QP) PostRecv(wrs ...verbs.RecvWR) error {
	if !q.posting() {
		return posted(0, errIsBlocking)
	}
	return posted(q.shim.PostRecv(wrs))
}

// State returns the QP's state.
func (q *QP) State() verbs.QPState { return q.Query().State }

// Query returns the QP's attributes.
func (q *QP) Query() (attr verbs.QPAttr) {
	q.shim.With(func(m *qp.QP) { attr = m.Query() })
	return attr
}

// Err explains the fault that put the QP in ERR or SQE, and matches its
// verbs.Status. It is nil if there was none.
func (q *QP) Err() (err error) {
	q.shim.With(func(m *qp.QP) { err = m.Err() })
	return err
}

// Stats returns the QP's counters, and TCP's view of its connection.
func (q *QP) Stats() verbs.QPStats { return q.shim.Stats() }

// Modify sets the attributes that mask selects, by the rules of ibv_modify_qp(3).
// On an error nothing changes. Most programs want Connect or Ready instead.
func (q *QP) Modify(attr verbs.QPAttr, mask verbs.QPAttrMask) error {
	err := q.dev.injected("modify_qp", syscall.EINVAL)
	if q.hashes {
		err = fault.Limit(syscall.EOPNOTSUPP, "a hash QP has no state; its work queues have")
	} else if mask&verbs.AttrState != 0 && attr.State == verbs.StateReset && q.driven.Load() == byBlocking {
		err = errIsBlocking // they would wait for ever for the completions that it drops
	} else if err == nil {
		err = q.shim.Modify(attr, mask)
		q.dev.check.Refused(err)
	}
	if q.dev.trace != nil {
		_ = q.dev.traced(err, "ibv_modify_qp(QP %#x, %s)", q.Num(), describeAttr(&attr, mask))
	}
	if err == nil && mask&verbs.AttrAH != 0 {
		var peer verbs.GID
		q.shim.With(func(m *qp.QP) { peer, _ = m.Peer() })
		q.dev.shim.Host().Invite(peer.Addr())
	}
	return err
}

// Endpoint returns what the peer needs for its Connect.
func (q *QP) Endpoint() verbs.Endpoint {
	return verbs.Endpoint{GID: q.dev.GID(), QPN: q.Num(), PSN: q.psn}
}

// Connect takes an RC or UC queue pair from RESET or INIT to RTS, aimed at peer.
// The QP serves every remote operation that a key allows, and waits without limit
// for the peer's receives. No packet is sent, and either side may be first.
func (q *QP) Connect(peer verbs.Endpoint) error {
	if q.typ == verbs.UD || q.typ == verbs.RawPacket {
		return fault.Invalid("a %v QP has no peer; call Ready", q.typ)
	}
	h := q.dev.shim.Host()
	return q.climb(verbs.QPAttr{
		Access: verbs.AccessRemote, AH: verbs.AHAttr{Global: true, GID: peer.GID, SGIDIndex: h.FirstIndex(), Port: 1}, PathMTU: h.ActiveMTU(),
		DestQPN: peer.QPN, RQPSN: peer.PSN, MaxRdAtomic: uint8(h.Limit(like.MaxIssued)), MaxDestRdAtomic: uint8(h.Limit(like.MaxServed)),
		Timeout: 14, RetryCount: 7, RNRRetry: 7, MinRNRTimer: minRNRTimer,
	})
}

// Ready takes a UD or raw packet queue pair from RESET or INIT to RTS. A UD one receives the datagrams
// that carry qkey.
func (q *QP) Ready(qkey uint32) error {
	if q.typ != verbs.UD && q.typ != verbs.RawPacket {
		return fault.Invalid("an %v QP needs a peer; call Connect", q.typ)
	}
	return q.climb(verbs.QPAttr{QKey: qkey})
}

func (q *QP) climb(attr verbs.QPAttr) error {
	if state := q.State(); state > verbs.StateInit {
		return fault.Invalid("the QP is in %v, not RESET or INIT", state)
	}
	attr.Port, attr.SQPSN = 1, q.psn
	for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
		if err := q.Modify(attr, qp.Needs(q.typ, attr.State)); err != nil {
			return err
		}
	}
	return nil
}

// AttachMcast makes a UD queue pair receive a group's datagrams, its own among them. A raw packet QP
// gets the frames for the group's MAC address, which may also be given as the GID's last six bytes.
func (q *QP) AttachMcast(group verbs.GID) error {
	q.dev.mu.Lock()
	defer q.dev.mu.Unlock()
	members := q.dev.members
	for limit, reached := range map[like.Limit]int{like.MaxAttached: q.dev.attached, like.MaxMembers: members[group], like.MaxGroups: len(members) - min(members[group], 1)} {
		if most := q.dev.limit(limit); reached >= most {
			return fault.Limit(syscall.ENOMEM, "the device has reached its %s of %d", limit, most)
		}
	}
	added, err := q.shim.Attach(group)
	if added {
		q.attached++
		q.dev.attached++
		members[group]++
	}
	return q.dev.traced(err, "ibv_attach_mcast(QP %#x, %v)", q.Num(), group)
}

// DetachMcast undoes AttachMcast.
func (q *QP) DetachMcast(group verbs.GID) error {
	q.dev.mu.Lock()
	defer q.dev.mu.Unlock()
	err := q.shim.Detach(group)
	if err == nil {
		q.attached--
		q.dev.attached--
		if q.dev.members[group]--; q.dev.members[group] <= 0 {
			delete(q.dev.members, group)
		}
	}
	return q.dev.traced(err, "ibv_detach_mcast(QP %#x, %v)", q.Num(), group)
}
