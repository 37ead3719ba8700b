package session_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/kmodshim/session"
)

func TestStopInAnyStepIsNotHeldAgainstThePeer(t *testing.T) {
	const began, woke = time.Hour, 2 * time.Hour
	for name, step := range map[string]func(d, ahead *session.Dial){
		"pause":            func(d, _ *session.Dial) { d.Paused(began, woke) },
		"wait for a turn":  func(_, ahead *session.Dial) { ahead.Refused(began, woke) },
		"connect":          func(d, _ *session.Dial) { d.Connected(began, woke) },
		"connect, in vain": func(d, _ *session.Dial) { d.ConnectFailed(began, woke, context.DeadlineExceeded) },
		"greeting":         func(d, _ *session.Dial) { d.Refused(began, woke) },
	} {
		port := new(session.Port)
		d := &session.Dial{Port: port}
		d.Refused(began-time.Millisecond, began)
		step(d, &session.Dial{Port: port})
		d.Refused(woke, woke+time.Millisecond)
		assert.Equal(t, time.Millisecond, d.RefusedFor(), name)
		assert.False(t, port.MissedSince(began), name)
	}
}

func TestKeepalivesThatNeverLeaveShowNoLife(t *testing.T) {
	const now = time.Hour
	assert.Equal(t, now, session.Health{Known: true, SinceHeard: time.Second}.AliveAt(now))
	assert.Equal(t, now-8*time.Second, session.Health{Known: true, SinceHeard: 10 * time.Second}.AliveAt(now))
	assert.Equal(t, now, session.Health{Known: true, SinceHeard: time.Minute, Unsent: 1}.AliveAt(now), "window probes back off")
}
