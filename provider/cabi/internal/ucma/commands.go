package ucma

import (
	"encoding/binary"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// commands has the forms for IP addresses. librdmacm keeps to those once it has
// been refused the InfiniBand port space.
var commands = map[uint32]command{
	cmdCreateID:     decoding("rdma_create_id", (*call).createID),
	cmdDestroyID:    decoding("rdma_destroy_id", (*call).destroyID),
	cmdBindIP:       decoding("rdma_bind_addr", (*call).bindIP),
	cmdResolveIP:    decoding("rdma_resolve_addr", (*call).resolveIP),
	cmdResolveRoute: decoding("rdma_resolve_route", (*call).resolveRoute),
	cmdQueryRoute:   decoding("rdma_query_route", (*call).queryRoute),
	cmdConnect:      decoding("rdma_connect", (*call).connect),
	cmdListen:       decoding("rdma_listen", (*call).listen),
	cmdAccept:       decoding("rdma_accept", (*call).accept),
	cmdReject:       decoding("rdma_reject", (*call).reject),
	cmdDisconnect:   decoding("rdma_disconnect", (*call).disconnect),
	cmdInitQPAttr:   decoding("rdma_init_qp_attr", (*call).initQPAttr),
	cmdGetEvent:     decoding("rdma_get_cm_event", (*call).getEvent),
	cmdSetOption:    decoding("rdma_set_option", (*call).setOption),
	cmdNotify:       decoding("rdma_notify", (*call).notify),
	cmdJoinIPMcast:  decoding("rdma_join_multicast", (*call).join),
	cmdLeaveMcast:   decoding("rdma_leave_multicast", (*call).leave),
	cmdMigrateID:    decoding("rdma_migrate_id", (*call).migrateID),
	cmdWriteEvent:   decoding("rdma_write_cm_event", (*call).writeEvent),
	cmdResolveIBService: {"rdma_resolve_addrinfo", func(*call) error {
		return fault.Limit(syscall.EOPNOTSUPP, "RAI_SA asks a subnet administrator, and an Ethernet port has none")
	}},
}

func (c *call) createID(args *createID) error {
	if err := c.checkRoom(args.Response, 4, 0); err != nil {
		return err
	}
	space, ok := map[uint16]framing.CMSpace{psTCP: framing.CMSpaceTCP, psUDP: framing.CMSpaceUDP}[args.PS]
	if !ok {
		// librdmacm asks for RDMA_PS_IB as it starts, to see whether it exists.
		return fault.Limit(syscall.EINVAL, "port space %#x is not supported, only RDMA_PS_TCP and RDMA_PS_UDP", args.PS)
	}
	inner := c.manager.NewID(space, c.handle)
	c.mu.Lock()
	id := c.register(inner)
	id.uid = args.UID
	id.moveTo(c.channel)
	c.mu.Unlock()
	return c.respond(args.Response, id.handle)
}

func (c *call) destroyID(args *destroyID) error {
	if err := c.checkRoom(args.Response, 4, 0); err != nil {
		return err
	}
	return c.with(args.ID, func(id *identifier) error { return c.respond(args.Response, c.destroy(id)) })
}

func (c *call) bindIP(args *bindIP) error {
	addr, err := args.Addr.required()
	if err != nil {
		return err
	}
	return c.with(args.ID, func(id *identifier) error { return id.Bind(addr) })
}

func (c *call) resolveIP(args *resolveIP) error {
	src, err := args.Src.addrPort()
	if err != nil {
		return err
	}
	dst, err := args.Dst.required()
	if err != nil {
		return err
	}
	return c.with(args.ID, func(id *identifier) error {
		return id.ResolveAddr(src, dst, time.Duration(args.TimeoutMS)*time.Millisecond)
	})
}

func (c *call) resolveRoute(args *resolveRoute) error {
	return c.with(args.ID, (*identifier).ResolveRoute)
}

func (c *call) queryRoute(args *query) error {
	if err := c.checkRoom(args.Response, binary.Size(queryRouteResp{}), 8); err != nil {
		return err
	}
	return c.with(args.ID, func(id *identifier) error { return c.respond(args.Response, c.routeResp(id.Route())) })
}

func (c *call) connect(args *connect) error {
	if args.Param.Valid == 0 {
		return fault.Invalid("there are no connection parameters")
	}
	return c.with(args.ID, func(id *identifier) error { return id.Connect(args.Param.params()) })
}

func (c *call) listen(args *listen) error { return c.with(args.ID, (*identifier).Listen) }

// accept with no parameters is the active side's rdma_establish.
func (c *call) accept(args *accept) error {
	return c.with(args.ID, func(id *identifier) error {
		if args.Param.Valid == 0 {
			return id.Establish()
		}
		c.mu.Lock()
		id.uid = args.UID // first: Established may come before Accept returns
		c.mu.Unlock()
		return id.Accept(args.Param.params())
	})
}

func (c *call) reject(args *reject) error {
	reason := uint16(args.Reason)
	if reason == 0 {
		reason = cm.ReasonConsumer
	}
	if reason != cm.ReasonConsumer && reason != cm.ReasonUnsupported {
		return fault.Invalid("a program may not give reason %d", reason)
	}
	return c.with(args.ID, func(id *identifier) error { return id.Reject(reason, args.PrivateData[:args.PrivateDataLen]) })
}

func (c *call) disconnect(args *disconnect) error { return c.with(args.ID, (*identifier).Disconnect) }

func (c *call) initQPAttr(args *initQPAttr) error {
	if err := c.checkRoom(args.Response, binary.Size(qpAttr{}), 0); err != nil {
		return err
	}
	if args.State > uint32(verbs.StateErr) {
		return fault.Invalid("%d is no QP state", args.State)
	}
	return c.with(args.ID, func(id *identifier) error {
		attr, mask, err := id.QPAttr(verbs.QPState(args.State))
		if err != nil {
			return err
		}
		return c.respond(args.Response, qpAttrOf(attr, mask))
	})
}

func (c *call) setOption(args *setOption) error {
	sizes := map[uint32]uint32{optionTOS: 1, optionReuseAddr: 4, optionAFOnly: 4, optionAckTimeout: 1}
	size, known := sizes[args.Name]
	switch {
	case args.Level != levelID || !known:
		return fault.Limit(syscall.ENOSYS, "option %d of level %d is not supported", args.Name, args.Level)
	case args.Length != size:
		return fault.Invalid("option %d takes %d bytes, not %d", args.Name, size, args.Length)
	}
	var value [4]byte
	if err := c.memory.Read(args.Value, value[:size]); err != nil {
		return err
	}
	return c.with(args.ID, func(id *identifier) error {
		switch on := value != [4]byte{}; args.Name {
		case optionReuseAddr:
			return id.SetReuseAddr(on)
		case optionAFOnly:
			return id.SetAFOnly(on)
		case optionAckTimeout:
			return id.SetAckTimeout(value[0])
		}
		id.SetTOS(value[0])
		return nil
	})
}

func (c *call) notify(args *notifyCmd) error {
	if args.Event != uint32(verbs.EventCommEst) {
		return fault.Invalid("event %d is not IBV_EVENT_COMM_EST", args.Event)
	}
	return c.with(args.ID, (*identifier).Notify)
}

func (c *call) join(args *joinIPMcast) error {
	if err := c.checkRoom(args.Response, 4, 0); err != nil {
		return err
	}
	addr, err := args.Addr.required()
	if err != nil {
		return err
	}
	return c.with(args.ID, func(id *identifier) error {
		path, err := id.Group(addr.Addr())
		if err != nil {
			return err
		}
		e := &event{resp: eventRespOf(id.JoinEvent(path), framing.CMSpaceUDP), owner: id}

		c.mu.Lock()
		defer c.mu.Unlock()
		if id.channel == nil {
			return fault.New(syscall.ENOENT, "id %d has been destroyed", args.ID)
		}
		e.group = &membership{owner: id}
		e.group.handle = c.groups.add(e.group)
		if id.groups == nil {
			id.groups = map[*membership]struct{}{}
		}
		id.groups[e.group] = struct{}{}
		e.resp.UID, e.resp.ID = args.UID, e.group.handle
		id.channel.events.push(e)
		return c.respond(args.Response, e.group.handle)
	})
}

func (c *call) leave(args *destroyID) error {
	if err := c.checkRoom(args.Response, 4, 0); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	group := c.groups.get(args.ID)
	if group == nil || group.owner.channel != c.channel {
		return fault.New(syscall.ENOENT, "there is no membership %d on this event channel", args.ID)
	}
	c.groups.remove(group.handle, group)
	delete(group.owner.groups, group)
	group.owner.withdraw(func(e *event) bool { return e.group == group })
	return c.respond(args.Response, group.reported)
}
