package inject

import "github.com/tcpverbs/tcpverbs/verbs"

// Occasion is what a rule counts, and can strike.
type Occasion uint8

// The occasions.
const (
	Request Occasion = iota // a send request is about to start
	Arrival                 // a message that takes a receive has come
	Call                    // a verb, or a step of rdma_cm, that has the name of the fault
)

// Effect is what a fault does.
type Effect uint8

// The effects.
const (
	Complete    Effect = iota // the request, or the receive, completes with Status
	NotReady                  // the message is refused as if no receive were posted
	Drop                      // the request succeeds, and is not sent
	Delay                     // it waits for Rule.Delay
	Reset                     // the QP's connections break
	QPEvent                   // Event is raised on the QP, its send CQ or its SRQ
	DeviceEvent               // or on the device
	Fail                      // the call fails
)

// Transports is a set of the services that a fault suits.
type Transports uint8

// The members.
const (
	Reliable Transports = 1 << iota
	Unreliable
	anyTransport = Reliable | Unreliable
)

// Fault is a kind of failure.
type Fault struct {
	Name     string
	Occasion Occasion
	Effect   Effect
	Status   verbs.Status
	Event    verbs.EventType
	suits    Transports
}

func (f *Fault) isEvent() bool {
	return f.Effect == QPEvent || f.Effect == DeviceEvent || f.Effect == Reset
}

func request(name string, status verbs.Status, suits Transports) Fault {
	return Fault{Name: name, Status: status, suits: suits}
}

func event(name string, effect Effect, e verbs.EventType) Fault {
	return Fault{Name: name, Effect: effect, Event: e, suits: anyTransport}
}

func call(name string) Fault { return Fault{Name: name, Occasion: Call, Effect: Fail} }

var faults = []Fault{
	request("loc_len", verbs.LocLenErr, anyTransport), request("loc_qp_op", verbs.LocQPOpErr, anyTransport),
	request("loc_prot", verbs.LocProtErr, anyTransport), request("mw_bind", verbs.MWBindErr, anyTransport),
	request("bad_resp", verbs.BadRespErr, Reliable), request("rem_inv_req", verbs.RemInvReqErr, Reliable),
	request("rem_access", verbs.RemAccessErr, Reliable), request("rem_op", verbs.RemOpErr, Reliable),
	request("retry_exc", verbs.RetryExcErr, Reliable), request("rnr_retry_exc", verbs.RNRRetryExcErr, Reliable),
	request("rem_abort", verbs.RemAbortErr, Reliable), request("fatal", verbs.FatalErr, anyTransport),
	request("resp_timeout", verbs.RespTimeoutErr, Reliable), request("general", verbs.GeneralErr, anyTransport),
	{Name: "recv_len", Occasion: Arrival, Status: verbs.LocLenErr, suits: Reliable},
	{Name: "recv_prot", Occasion: Arrival, Status: verbs.LocProtErr, suits: anyTransport},
	{Name: "recv_access", Occasion: Arrival, Status: verbs.LocAccessErr, suits: Reliable},
	{Name: "rnr", Occasion: Arrival, Effect: NotReady, suits: Reliable},
	{Name: "drop", Effect: Drop, suits: Unreliable},
	{Name: "delay", Effect: Delay, suits: anyTransport},
	{Name: "reset", Effect: Reset, suits: anyTransport},

	event("qp_fatal", QPEvent, verbs.EventQPFatal), event("qp_req_err", QPEvent, verbs.EventQPReqErr),
	event("qp_access_err", QPEvent, verbs.EventQPAccessErr), event("cq_err", QPEvent, verbs.EventCQErr),
	event("srq_err", QPEvent, verbs.EventSRQErr), event("path_mig", QPEvent, verbs.EventPathMig),
	event("path_mig_err", QPEvent, verbs.EventPathMigErr),
	event("port_down", DeviceEvent, verbs.EventPortErr), event("device_fatal", DeviceEvent, verbs.EventDeviceFatal),
	event("lid_change", DeviceEvent, verbs.EventLIDChange), event("pkey_change", DeviceEvent, verbs.EventPKeyChange),
	event("gid_change", DeviceEvent, verbs.EventGIDChange), event("sm_change", DeviceEvent, verbs.EventSMChange),
	event("client_reregister", DeviceEvent, verbs.EventClientReregister),

	call("alloc_pd"), call("reg_mr"), call("alloc_mw"), call("create_cq"), call("create_qp"), call("create_srq"), call("create_ah"),
	call("modify_qp"),
	call("cm_addr_error"), call("cm_route_error"), call("cm_reject"), call("cm_unreachable"), call("cm_connect_error"),
	call("cm_disconnect"), call("cm_addr_change"), call("cm_device_removal"), call("cm_multicast_error"),
}

// opcodes has a bit for each verbs.Opcode that a name stands for.
var opcodes = map[string]uint32{
	"send":   1<<verbs.OpSend | 1<<verbs.OpSendImm | 1<<verbs.OpSendInv,
	"write":  1<<verbs.OpWrite | 1<<verbs.OpWriteImm | 1<<verbs.OpAtomicWrite,
	"read":   1 << verbs.OpRead,
	"atomic": 1<<verbs.OpCompareSwap | 1<<verbs.OpFetchAdd,
	"flush":  1 << verbs.OpFlush,
	"bind":   1<<verbs.OpBindMW | 1<<verbs.OpLocalInv,
}
