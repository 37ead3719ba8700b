package gsi

import (
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
)

// receive takes a MAD from the peer's address that names this exchange, or repeats its request.
func (x *exchange) receive(m mad.Message) {
	switch {
	case m.IsRequest():
		x.repeated()
	case x.lookup():
		if m.Kind == mad.SIDRREP && x.step == sentRequest {
			x.lookedUp(m)
		}
	case x.step == sentRequest:
		x.answered(m)
	case m.Kind == mad.REP && x.active && x.remote == 0 && x.verdict.Kind != 0: // to a request that we have given up
		x.verdict.Remote = m.Local
		x.send(x.verdict)
	case m.Local != x.remote: // a late copy of the request has reached another listener, or none
		if r, ok := stray(m); ok {
			x.send(r)
		}
	default:
		x.follow(m)
	}
}

func (x *exchange) repeated() {
	switch {
	case x.verdict.Kind != 0:
		x.send(x.verdict)
	case x.step == gotRequest && !x.lookup():
		x.send(x.message(mad.MRA))
	case x.opening.Kind != 0:
		x.send(x.opening)
	case x.step == over:
		x.send(refusal(x.request, mad.ReasonStale))
	}
}

func (x *exchange) lookedUp(m mad.Message) {
	switch m.Reason {
	case mad.StatusNoService:
		x.closedPort(cm.ErrNoListener)
		return
	case mad.StatusValid:
		x.hear(framing.CMReply, m)
	default:
		x.hear(framing.CMReject, m)
	}
	x.end()
}

// answered takes what follows our REQ. A DREQ that overtakes the REP will come again.
func (x *exchange) answered(m mad.Message) {
	switch {
	case m.Kind == mad.MRA:
		x.prolong(m)
	case m.Kind == mad.REP:
		x.step, x.opening, x.remote, x.peerQPN = gotReply, mad.Message{}, m.Local, m.QPN
		x.hear(framing.CMReply, m)
	case m.Kind != mad.REJ:
	case m.Reason == mad.ReasonNoService && m.Local == 0:
		x.closedPort(cm.ErrNoListener)
	case m.Reason == mad.ReasonMTU && m.Local == 0 && m.MTU != 0:
		if m.MTU < x.request.MTU { // or else it answers an earlier REQ
			x.request.MTU, x.opening.MTU = m.MTU, m.MTU
			x.ask(x.opening)
		}
	default:
		x.hear(framing.CMReject, m)
		x.end()
	}
}

// prolong grants the time that an MRA asks for. The copies go on, in case a REJ is lost or the peer dies.
func (x *exchange) prolong(m mad.Message) {
	x.limit = x.waited + x.patience + 4096*time.Nanosecond<<m.Timeout
}

// closedPort says that nobody is where our last message went.
func (x *exchange) closedPort(cause error) {
	switch {
	case x.step == sentRequest && x.waited >= listenGrace:
		x.lose(cause)
	case x.step != sentRequest && x.step != gotDREQ && x.step != over:
		x.lose(cm.ErrPeerGone)
	}
}

// follow takes a MAD once both ends are known.
func (x *exchange) follow(m mad.Message) {
	switch {
	case m.Kind == mad.DREQ:
		x.disconnected(m)
	case x.step == over:
		if x.verdict.Kind != 0 && (m.Kind == mad.REP || m.Kind == mad.RTU) {
			x.send(x.verdict)
		}
	case x.step == gotDREQ:
	case m.Kind == mad.REJ:
		x.hear(framing.CMReject, m)
		x.end()
	case m.Kind == mad.DREP && x.step == sentDREQ:
		x.hear(framing.CMDisconnect, mad.Message{})
		x.end()
	case m.Kind == mad.MRA && x.opening.Kind != 0:
		x.prolong(m)
	case m.Kind == mad.RTU:
		x.ready()
	case m.Kind == mad.REP && x.step == gotReply:
		wait := x.message(mad.MRA)
		wait.About = mad.AboutREP
		x.send(wait)
	case m.Kind == mad.REP && x.active:
		x.send(x.message(mad.RTU))
	}
}

func (x *exchange) ready() {
	x.opening = mad.Message{}
	if x.step == sentReply {
		x.step = connected
		x.hear(framing.CMReady, mad.Message{})
	}
}

func (x *exchange) disconnected(m mad.Message) {
	drep, _ := stray(m)
	switch x.step {
	case gotRequest, gotDREQ:
	case over:
		x.send(drep)
	case sentDREQ:
		x.send(drep)
		x.hear(framing.CMDisconnect, mad.Message{})
		x.end()
	default:
		x.ready() // in place of an RTU that was lost
		x.step, x.drep = gotDREQ, drep
		x.hear(framing.CMDisconnect, mad.Message{})
	}
}
