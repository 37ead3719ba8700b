package stream

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/loss"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// This file sends the probes that package loss calls for. Each end looks after what it has
// sent, until the other's kernel has acknowledged that, so no probe needs an answer.

var (
	budgets loss.Budgets
	epoch   = time.Now()
)

func (m *carrier) newSocket(conn *greet.Conn) *socket {
	st := &socket{m: m, conn: conn}
	st.loss = loss.NewWatch(budgets.Of(conn.Peer().Addr()), func() (f loss.Flight) {
		_ = conn.Control(func(fd int) { f = loss.Flight(tcpbind.ReadFlight(fd)) }) // a closed one needs no probe
		return f
	})
	return st
}

// watchLoss follows the queueing of a greeting or a message, under the manager's lock.
func (st *socket) watchLoss() {
	now := time.Since(epoch)
	if !st.loss.Sent(now) {
		return
	}
	if wait := st.loss.Start(now) - now; st.look == nil {
		st.look = time.AfterFunc(wait, st.lookForLoss)
	} else {
		st.look.Reset(wait)
	}
}

func (st *socket) lookForLoss() {
	st.m.Lock()
	now := time.Since(epoch)
	probes, next := st.loss.Look(now, st.probes || st.greeting, 0)
	if next != 0 {
		st.look.Reset(next - now)
	}
	st.m.Unlock()
	for range probes {
		st.queueProbe()
		st.flush()
	}
}

func (st *socket) queueProbe() {
	st.m.Lock()
	defer st.m.Unlock()
	switch {
	case st.greeting: // nothing is agreed yet, and any release takes these
		st.queueByte()
	case st.probes:
		st.queue(frameHeader(st.queuedMessages, 0).Append(nil)[st.ahead:])
		st.ahead = 0
	}
}

// acknowledge has the kernel do so now, and not in 40 ms, after a message that has no answer. The peer would probe meanwhile.
func (st *socket) acknowledge() {
	_ = st.conn.Control(func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
}

// discardProbes precedes a close, which they would make a reset if they were unread.
func (st *socket) discardProbes() {
	_ = st.conn.Control(func(fd int) { _, _, _ = unix.Recvfrom(fd, make([]byte, maxPayload), unix.MSG_DONTWAIT) })
}
