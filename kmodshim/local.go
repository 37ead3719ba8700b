package kmodshim

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/shmbind"
	"github.com/tcpverbs/tcpverbs/tcpbind"
)

// This file moves a connection within the host to shared memory.

// prefersMemory reports whether a connection with these options should be in shared memory.
func (d *Device) prefersMemory(peer netip.Addr, o tcpbind.Options) bool {
	return d.allowsMemory(o) && d.host.IsLocal(peer)
}

func (d *Device) allowsMemory(o tcpbind.Options) bool {
	if local := d.host.Settings.Local; local != settings.LocalAuto {
		return local == settings.LocalShared
	}
	return o.CC == "" && o.Rate == 0 && !o.Multipath && o.Marker == nil
}

// stayOnTCP says why a connection is not in shared memory after all.
func (d *Device) stayOnTCP(why error) {
	say := d.log.Debugf
	if !d.stayed.Swap(true) {
		say = d.log.Infof
		if d.host.Settings.Local == settings.LocalShared {
			say = d.log.Warnf
		}
	}
	say("a connection within this host stays on TCP: %v", why)
}

// stayOnTCP is silent once the dial has been called off, which may be why it failed.
func (d *dial) stayOnTCP(why error) {
	if d.ctx.Err() == nil {
		d.dev.stayOnTCP(why)
	}
}

// offerMemory adds a ticket to a greeting. Settle follows, with the answer if that was
// accepted, and returns the link if the answer takes the offer up.
func (d *dial) offerMemory(ours *framing.Greeting) (settle func(answer *framing.Greeting) *connection) {
	none := func(*framing.Greeting) *connection { return nil }
	if ours.Features&framing.FeatureJoin != 0 || !d.dev.prefersMemory(d.to.addr.Addr(), d.options) {
		return none
	}
	offer, err := d.dev.desk.Offer()
	if err != nil {
		d.stayOnTCP(err)
		return none
	}
	ours.Features, ours.Ticket = ours.Features|framing.FeatureRings, offer.Ticket
	return func(answer *framing.Greeting) *connection {
		local, err := offer.Take()
		switch {
		case answer == nil:
		case local != nil && answer.Features&framing.FeatureRings != 0:
			return newLocalConnection(local)
		default:
			d.stayOnTCP(cmp.Or(err, errDeclined))
		}
		if local != nil {
			local.Abort()
		}
		return nil
	}
}

var errDeclined = errors.New("the peer asks for TCP, belongs to another user, is of another release, or is short of memory")

// arrival is a greeted connection that has not been given to a QP.
type arrival struct {
	*greet.Conn
	greeting framing.Greeting
	local    *shmbind.Link // the dialler's memory, until take
}

// claimMemory fetches what the greeting offers, if the QP wants it.
func (q *QP) claimMemory(a *arrival) {
	if a.greeting.Features&framing.FeatureRings == 0 {
		return
	}
	g := q.LockAsleep()
	wanted := q.dev.prefersMemory(a.Peer().Addr(), q.currentOptions())
	g.Unlock()
	if !wanted {
		return
	}
	var err error
	a.local, err = shmbind.Claim(&a.greeting.Ticket, q.dev.host.Settings.Timeout)
	if err != nil && !errors.Is(err, shmbind.ErrNotGiven) { // a dialler that is still there says why
		q.dev.stayOnTCP(err)
	}
}

// take returns the link that an arrival becomes, under the group's lock.
func (q *QP) take(a *arrival) (*connection, error) {
	if local := a.local; local != nil && q.dev.prefersMemory(a.Peer().Addr(), q.currentOptions()) {
		a.local = nil
		return newLocalConnection(local), nil
	}
	fd, tls, err := a.Detach()
	return newConnection(fd, tls), err
}

// answer sends the answer for a link that take returned, or else returns it, to go ahead of the frames.
func (a *arrival) answer(l *connection, answer framing.Greeting) []byte {
	if l.local == nil {
		return answer.Append(nil)
	}
	answer.Features |= framing.FeatureRings
	_ = a.WriteGreeting(answer) // it fits a new socket, and a dialler that misses it closes the link
	return nil
}

func (a *arrival) close() {
	_ = a.Close()
	if a.local != nil {
		a.local.Abort()
	}
}

// trimLater has a link in shared memory give its pages back once it is idle. All links do so at the same times.
func (l *connection) trimLater() {
	const every = 250 * time.Millisecond
	l.QP.Group().SetTimer(&l.trim, (progress.Now() + every + every/2).Truncate(every))
}

func (l *connection) trimNow(*progress.Group) {
	if !l.Closed() && !l.local.Trim() {
		l.trimLater()
	}
}
