package gsi

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	// Pauses between the copies of a message double from the first to the last.
	firstPause = 50 * time.Millisecond
	lastPause  = 2 * time.Second
	// listenGrace is how long a closed port is tried again: qperf announces its port before it listens.
	listenGrace = 150 * time.Millisecond
	// serviceTimeout, in an MRA, asks for 69 s, as Linux does.
	serviceTimeout = 24
	// ackTimeout, in a REQ, is for the peer's QP: 0.5 s a try, as Linux asks.
	ackTimeout = 17
)

var errSilent = fmt.Errorf("%w (UDP port 4791: a firewall may drop it, or the peer may not be on the wire roce)", cm.ErrSilent)

// step is how far an exchange has come.
type step uint8

const (
	sentRequest step = iota
	gotReply
	gotRequest
	sentReply
	connected
	sentDREQ
	gotDREQ
	over
)

// exchange turns the messages of one connection, or one lookup, into MADs that may be lost, repeated
// and reordered, and back again. It has no socket, lock or clock. Its methods add to out, heard and
// lost, which its driver takes; and while it is waiting, the driver calls resend after each pause.
type exchange struct {
	step          step
	active        bool
	request       mad.Message
	local, remote uint32 // communication IDs
	guid          uint64
	peerQPN       uint32

	// opening is our REQ, SIDRREQ or REP, until it is answered. verdict is our REJ or SIDRREP.
	// Each has Kind 0 when there is none.
	opening, verdict mad.Message
	drep             mad.Message // for the DREQ that has come

	pause, waited   time.Duration
	limit, patience time.Duration // of this wait, and of any to begin with

	out   []mad.Message
	heard []framing.CMMessage // each once, and in order
	lost  error
}

// dial starts an exchange by sending a request between two GIDs.
func dial(id uint32, guid uint64, request framing.CMMessage, from, to netip.Addr, patience time.Duration) *exchange {
	m := mad.Message{
		Kind: mad.SIDRREQ, TID: uint64(id), Local: id, Service: mad.ServiceOf(uint8(request.Space), request.Destination.Port()),
		Source: request.Source, Destination: request.Destination.Addr(), Private: request.PrivateData,
	}
	if request.Space == framing.CMSpaceTCP {
		m.Kind, m.GUID, m.LocalGID, m.RemoteGID = mad.REQ, guid, from, to
		m.MTU, m.TrafficClass, m.AckTimeout, m.RetryCount = request.PathMTU, request.TrafficClass, ackTimeout, request.RetryCount
		if m.MTU == 0 {
			m.MTU = uint8(verbs.MTU4096)
		}
		describeQP(&m, request)
	}
	x := &exchange{step: sentRequest, active: true, request: m, local: id, guid: guid, opening: m, patience: patience}
	x.ask(m)
	return x
}

// answer starts the exchange of a request that has come.
func answer(id uint32, guid uint64, request mad.Message, patience time.Duration) *exchange {
	return &exchange{step: gotRequest, request: request, local: id, remote: request.Local, guid: guid, peerQPN: request.QPN, patience: patience}
}

func describeQP(m *mad.Message, msg framing.CMMessage) {
	m.QPN, m.PSN, m.ResponderResources, m.InitiatorDepth = msg.QPN, msg.PSN, msg.ResponderResources, msg.InitiatorDepth
	m.RNRRetryCount, m.SRQ, m.FlowControl = msg.RNRRetryCount, msg.SRQ, msg.FlowControl
}

// translate returns the connection manager's form of a MAD that is, or answers, a request.
func translate(kind framing.CMType, m, request mad.Message) framing.CMMessage {
	msg := framing.CMMessage{
		Type: kind, Space: spaceOf(request), Reason: m.Reason, QPN: m.QPN, PSN: m.PSN, QKey: m.QKey,
		ResponderResources: m.ResponderResources, InitiatorDepth: m.InitiatorDepth, RetryCount: m.RetryCount, RNRRetryCount: m.RNRRetryCount,
		TrafficClass: m.TrafficClass, SRQ: m.SRQ, FlowControl: m.FlowControl, PathMTU: request.MTU, PrivateData: m.Private,
	}
	if kind == framing.CMRequest {
		msg.Source, msg.Destination = m.Source, netip.AddrPortFrom(m.Destination, uint16(m.Service))
	}
	return msg
}

func spaceOf(request mad.Message) framing.CMSpace {
	if request.Kind == mad.SIDRREQ {
		return framing.CMSpaceUDP
	}
	return framing.CMSpaceTCP
}

// refusal answers a MAD for which nothing is kept.
func refusal(m mad.Message, reason uint16) mad.Message {
	r := mad.Message{Kind: mad.REJ, TID: m.TID, Local: m.Remote, Remote: m.Local, Reason: reason}
	switch {
	case m.Kind == mad.REP:
		r.About = mad.AboutREP
	case m.Kind == mad.SIDRREQ && reason == mad.ReasonNoService:
		r.Kind, r.Service, r.Reason = mad.SIDRREP, m.Service, mad.StatusNoService
	case m.Kind == mad.SIDRREQ:
		r.Kind, r.Service, r.Reason = mad.SIDRREP, m.Service, mad.StatusRejected
	}
	return r
}

// stray returns the answer to a MAD whose connection is unknown, if it has one.
func stray(m mad.Message) (mad.Message, bool) {
	switch m.Kind {
	case mad.DREQ:
		return mad.Message{Kind: mad.DREP, TID: m.TID, Local: m.Remote, Remote: m.Local}, true
	case mad.REP:
		return refusal(m, mad.ReasonStale), true
	}
	return mad.Message{}, false
}

func (x *exchange) lookup() bool { return x.request.Kind == mad.SIDRREQ }

func (x *exchange) message(kind mad.Kind) mad.Message {
	m := mad.Message{Kind: kind, TID: x.request.TID, Local: x.local, Remote: x.remote}
	switch kind {
	case mad.DREQ:
		m.TID, m.QPN = 1<<32|uint64(x.local), x.peerQPN
	case mad.MRA:
		m.Timeout = serviceTimeout
	case mad.SIDRREP:
		m.Service = x.request.Service
	}
	return m
}

func (x *exchange) send(m mad.Message) { x.out = append(x.out, m) }

// ask sends a message that is repeated until it is answered.
func (x *exchange) ask(m mad.Message) {
	x.pause, x.waited, x.limit = firstPause, 0, x.patience
	x.send(m)
}

func (x *exchange) hear(kind framing.CMType, m mad.Message) {
	x.heard = append(x.heard, translate(kind, m, x.request))
}

// waiting reports whether resend is due after the pause.
func (x *exchange) waiting() bool { return x.opening.Kind != 0 || x.step == sentDREQ }

// resend counts pauses and reads no clock, so a process that was stopped does not blame its peer.
func (x *exchange) resend() {
	x.waited += x.pause
	if x.waited > x.limit {
		x.lose(errSilent)
		return
	}
	x.pause = min(2*x.pause, lastPause)
	if x.opening.Kind != 0 {
		x.send(x.opening)
	}
	if x.step == sentDREQ {
		x.send(x.message(mad.DREQ))
	}
}

// end leaves only the answering of repeats.
func (x *exchange) end() { x.step, x.opening = over, mad.Message{} }

func (x *exchange) lose(cause error) {
	x.lost = cause
	x.end()
}

// say takes the connection manager's next message after its request.
func (x *exchange) say(msg framing.CMMessage) {
	switch {
	case x.step == over:
	case x.lookup():
		x.endLookup(msg)
	case msg.Type == framing.CMReject:
		x.reject(msg)
	case msg.Type == framing.CMReply:
		x.step, x.opening = sentReply, x.message(mad.REP)
		x.opening.GUID, x.opening.Private = x.guid, msg.PrivateData
		describeQP(&x.opening, msg)
		x.ask(x.opening)
	case msg.Type == framing.CMReady && x.step == gotReply:
		x.step = connected
		x.send(x.message(mad.RTU))
	case msg.Type == framing.CMDisconnect && x.step == gotDREQ:
		x.send(x.drep)
		x.end()
	case msg.Type == framing.CMDisconnect:
		x.step = sentDREQ
		x.ask(x.message(mad.DREQ))
	}
}

func (x *exchange) endLookup(msg framing.CMMessage) {
	if !x.active {
		x.verdict = x.message(mad.SIDRREP)
		x.verdict.QPN, x.verdict.QKey, x.verdict.Private = msg.QPN, msg.QKey, msg.PrivateData
		if msg.Type == framing.CMReject {
			x.verdict.Reason = mad.StatusRejected
		}
		x.send(x.verdict)
	}
	x.end()
}

func (x *exchange) reject(msg framing.CMMessage) {
	x.verdict = x.message(mad.REJ)
	x.verdict.Reason, x.verdict.GUID, x.verdict.Private = msg.Reason, x.guid, msg.PrivateData
	switch x.step {
	case gotRequest:
		x.verdict.About = mad.AboutREQ
	case gotReply:
		x.verdict.About = mad.AboutREP
	default:
		x.verdict.About = mad.AboutOther
	}
	x.send(x.verdict)
	x.end()
}

// leave says goodbye for a program that is ending, as a kernel would.
func (x *exchange) leave() {
	switch x.step {
	case sentRequest:
		x.say(framing.CMMessage{Type: framing.CMReject, Reason: cm.ReasonTimeout})
	case gotRequest, gotReply:
		x.say(framing.CMMessage{Type: framing.CMReject, Reason: cm.ReasonConsumer})
	case sentReply, connected, gotDREQ:
		x.say(framing.CMMessage{Type: framing.CMDisconnect})
	}
}
