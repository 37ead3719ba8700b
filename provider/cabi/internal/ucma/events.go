package ucma

import (
	"encoding/binary"
	"slices"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

var errNoEvent = fault.Limit(syscall.EAGAIN, "no event is waiting")

// handle is the manager's event handler.
func (s *Server) handle(e cm.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	queued := &event{resp: eventRespOf(e, e.ID.Space()), owner: s.byID[e.ID]}
	subject := queued.owner
	if e.Type == cm.ConnectRequest {
		subject = s.register(e.ID)
		queued.owner, queued.request = s.byID[e.Listener], subject
	} else if subject.uid == 0 {
		// librdmacm cannot yet be told of this id. As in Linux, its accept fails instead.
		return
	}
	s.explain(e)
	queued.resp.UID, queued.resp.ID = queued.owner.uid, subject.handle
	queued.owner.channel.events.push(queued)
}

// explain logs what an event's status has no room for.
func (s *Server) explain(e cm.Event) {
	switch {
	case e.Cause != nil && e.Status < 0:
		s.log.Warnf("rdma_cm: %v", e.Cause)
	case e.Cause != nil:
		s.log.Infof("rdma_cm: %v", e.Cause) // a closed port or a peer's exit: programs expect those
	case e.Peer.Type == framing.CMReject && e.Peer.Reason == cm.ReasonInvalidGID:
		s.log.Warnf("rdma_cm: the peer's device cannot reach ours; its log says why")
	}
}

// register gives an ID a handle. The caller holds the lock.
func (s *Server) register(inner *cm.ID) *identifier {
	id := &identifier{ID: inner}
	id.handle, s.byID[inner] = s.ids.add(id), id
	return id
}

// moveTo puts an identifier in a channel, or in none. The caller holds the lock.
func (id *identifier) moveTo(ch *channel) {
	if id.channel != nil {
		delete(id.channel.ids, id)
	}
	id.channel = ch
	if ch != nil {
		ch.ids[id] = struct{}{}
	}
}

// withdraw takes back those of the identifier's untaken events that match. The
// caller holds the lock.
func (id *identifier) withdraw(match func(*event) bool) (events []*event) {
	id.untaken = slices.DeleteFunc(id.untaken, func(e *event) bool {
		if !match(e) {
			return false
		}
		id.channel.events.remove(e)
		events = append(events, e)
		return true
	})
	return events
}

func anyEvent(*event) bool { return true }

// destroy ends an identifier, and the requests that it never handed out. It
// returns how many of its events were handed out.
func (s *Server) destroy(id *identifier) uint32 {
	id.Close()
	s.mu.Lock()
	unseen := id.withdraw(anyEvent)
	id.moveTo(nil)
	s.ids.remove(id.handle, id)
	delete(s.byID, id.ID)
	for group := range id.groups {
		s.groups.remove(group.handle, group)
	}
	reported := id.reported
	s.mu.Unlock()
	for _, e := range unseen {
		if e.request != nil {
			s.destroy(e.request)
		}
	}
	return reported
}

func (c *call) getEvent(args *getEvent) error {
	if err := c.checkRoom(args.Response, binary.Size(eventResp{}), 12); err != nil {
		return err
	}
	c.mu.Lock()
	e, ok := c.channel.events.take()
	if ok {
		e.owner.reported++
		if e.group != nil {
			e.group.reported++
		}
		if e.request != nil {
			e.request.moveTo(c.channel)
		}
	}
	c.mu.Unlock()
	if !ok {
		return errNoEvent
	}
	if e.request != nil {
		e.request.Seen()
	}
	return c.respond(args.Response, e.resp)
}

// migrateID moves an identifier, with its untaken events, to the call's channel.
func (c *call) migrateID(args *migrateID) error {
	if err := c.checkRoom(args.Response, 4, 0); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	id, from := c.ids.get(args.ID), c.channels[int(args.FD)]
	if id == nil || from == nil || id.channel != from {
		return fault.New(syscall.ENOENT, "descriptor %d is no event channel with an id %d", args.FD, args.ID)
	}
	events := id.withdraw(anyEvent)
	id.moveTo(c.channel)
	for _, e := range events {
		c.channel.events.push(e)
	}
	return c.respond(args.Response, id.reported)
}

// writeEvent queues an event of the program's own, or librdmacm's.
func (c *call) writeEvent(args *writeEvent) error {
	const user, internal = 18, 19
	if args.Event != user && args.Event != internal {
		return fault.Invalid("a program may not raise event %d", args.Event)
	}
	return c.with(args.ID, func(id *identifier) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if id.channel == nil || id.uid == 0 {
			return fault.Invalid("id %d has been destroyed, or is yet to be accepted", args.ID)
		}
		e := &event{resp: eventResp{UID: id.uid, ID: id.handle, Event: args.Event, Status: args.Status}, owner: id}
		copy(e.resp.Param[:], args.Arg[:])
		id.channel.events.push(e)
		return nil
	})
}
