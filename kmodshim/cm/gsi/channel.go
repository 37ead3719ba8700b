package gsi

import (
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

const (
	// linger is how long an exchange that is over answers repeats. Linux sends two in that time.
	linger = 10 * time.Second
	// leaveTime bounds how long a process that is ending repeats its DREQs.
	leaveTime = 400 * time.Millisecond
)

// channel is a [cm.Channel]. The manager's lock guards it.
type channel struct {
	m *carrier
	route
	named bool // the route's ends are the addresses that the program knows
	x     *exchange
	conn  *cm.Conn

	origin  *listener // of a passive channel, while its request may come again
	timer   *time.Timer
	closed  bool
	exiting bool // the program is past hearing of anything
}

func (ch *channel) Send(msg framing.CMMessage) {
	ch.x.say(msg)
	ch.transmit()
}

// Reached cannot know: a request may have arrived though nothing has come back.
func (ch *channel) Reached() bool { return ch.x.step != over }

func (ch *channel) Close() {
	ch.closed = true
	ch.x.end()
	if ch.m.byID[ch.x.local] == ch {
		ch.after(linger, ch.forget)
	}
}

func (ch *channel) forget() {
	m := ch.m
	delete(m.byID, ch.x.local)
	if key := (requestKey{ch.theirs, ch.x.remote}); m.byRequest[key] == ch {
		delete(m.byRequest, key)
	}
	ch.leaveOrigin()
	m.closeIfUnused()
}

func (ch *channel) leaveOrigin() {
	if ch.origin != nil {
		ch.origin.release()
		ch.origin = nil
	}
}

// after calls f under the lock, unless the timer has been replaced by then.
func (ch *channel) after(d time.Duration, f func()) {
	ch.stopTimer()
	var timer *time.Timer
	timer = time.AfterFunc(d, func() {
		ch.m.Lock()
		defer ch.m.Unlock()
		if ch.timer == timer {
			ch.timer = nil
			f()
		}
	})
	ch.timer = timer
}

func (ch *channel) stopTimer() {
	if ch.timer != nil {
		ch.timer.Stop()
		ch.timer = nil
	}
}

// transmit sends the exchange's MADs, and times its pause.
func (ch *channel) transmit() {
	x := ch.x
	for _, m := range x.out {
		ch.m.send(ch.route, m)
	}
	x.out = nil
	switch {
	case ch.closed:
	case !x.waiting():
		ch.stopTimer()
	case ch.timer == nil || x.waited == 0:
		ch.after(x.pause, func() {
			x.resend()
			ch.flush()
		})
	}
}

// flush carries out all that the exchange has decided.
func (ch *channel) flush() {
	ch.transmit()
	heard, lost := ch.x.heard, ch.x.lost
	ch.x.heard, ch.x.lost = nil, nil
	if ch.exiting {
		return
	}
	for _, msg := range heard {
		switch msg.Type {
		case framing.CMDisconnect:
			ch.settled(func() { ch.deliver(msg) })
			continue
		case framing.CMReady:
			ch.leaveOrigin()
		case framing.CMReply:
			msg.GID = ch.theirs
			if ch.named {
				msg.Via = ch.theirs
			}
		}
		ch.deliver(msg)
	}
	if lost != nil {
		ch.settled(func() { ch.conn.Lose(lost) })
	}
}

func (ch *channel) deliver(msg framing.CMMessage) {
	if err := ch.conn.Receive(msg); err != nil {
		ch.conn.Lose(err)
	}
}

// settled calls f, the channel's last word, under the lock and after the QP's last acknowledgements.
func (ch *channel) settled(f func()) {
	go func() {
		ch.conn.Settle()
		ch.m.Lock()
		defer ch.m.Unlock()
		f()
	}()
}

// running holds the carriers that have an endpoint.
var running sync.Map

// Exit ends the process's connections, as a kernel would, and gives lost DREQs a moment to be repeated.
func Exit() {
	each := func(f func(ch *channel)) {
		for m := range running.Range {
			m := m.(*carrier)
			m.Lock()
			for _, ch := range m.byID {
				f(ch)
			}
			m.Unlock()
		}
	}
	each(func(ch *channel) {
		ch.exiting = true
		ch.x.leave()
		ch.transmit()
	})
	for start, pause := time.Now(), 100*time.Microsecond; time.Since(start) < leaveTime; pause = min(2*pause, 10*time.Millisecond) {
		waiting := false
		each(func(ch *channel) { waiting = waiting || ch.x.waiting() })
		if !waiting {
			return
		}
		time.Sleep(pause)
	}
}
