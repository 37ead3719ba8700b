package verbs

import "time"

// WC is a work completion. When Status is not Success, only ID, Status and
// QPN mean anything.
type WC struct {
	ID      uint64
	Status  Status
	Opcode  WCOpcode
	Flags   WCFlags
	SLID    uint16 // the LID of a datagram's sender
	ByteLen uint32 // the message's length; a datagram's includes GRHSize
	QPN     uint32 // the local QP
	SrcQPN  uint32 // the QP that sent a received message

	Imm             uint32 // with WCWithImm
	InvalidatedRKey uint32 // with WCWithInv

	FlowTag uint32 // of the rule that steered a frame here
	VLAN    uint16 // the tag that was stripped from it, or 0

	// Timestamp is the device's clock at completion, on a CQ that keeps it. A frame's is that of its arrival.
	Timestamp time.Duration
}

// Err returns nil for a successful completion, and its Status otherwise.
func (wc WC) Err() error {
	if wc.Status == Success {
		return nil
	}
	return wc.Status
}

// Status is the outcome of a work request. It is an error, so that
// errors.Is(err, verbs.RetryExcErr) works on WC.Err and on a QP's failure.
type Status uint8

// The outcomes.
const (
	Success        Status = 0
	LocLenErr      Status = 1  // the message does not fit the local buffers or limits
	LocQPOpErr     Status = 2  // the QP could not carry the request out
	LocProtErr     Status = 4  // a local key does not cover the buffer
	WRFlushErr     Status = 5  // the QP had failed before this request's turn
	MWBindErr      Status = 6  // a window could not be bound or invalidated
	BadRespErr     Status = 7  // the peer's response broke the protocol
	LocAccessErr   Status = 8  // a write with immediate was refused here
	RemInvReqErr   Status = 9  // the peer cannot take such a request
	RemAccessErr   Status = 10 // the remote key does not allow it
	RemOpErr       Status = 11 // the peer's receive was faulty
	RetryExcErr    Status = 12 // the peer has gone, or did not answer in time
	RNRRetryExcErr Status = 13 // the peer posted no receive in time

	// Only an injected fault gives these.
	RemAbortErr    Status = 16
	FatalErr       Status = 19
	RespTimeoutErr Status = 20
	GeneralErr     Status = 21
)

var statusNames = map[Status]string{
	Success: "SUCCESS", LocLenErr: "LOC_LEN_ERR", LocQPOpErr: "LOC_QP_OP_ERR", LocProtErr: "LOC_PROT_ERR",
	WRFlushErr: "WR_FLUSH_ERR", MWBindErr: "MW_BIND_ERR", BadRespErr: "BAD_RESP_ERR", LocAccessErr: "LOC_ACCESS_ERR",
	RemInvReqErr: "REM_INV_REQ_ERR", RemAccessErr: "REM_ACCESS_ERR", RemOpErr: "REM_OP_ERR",
	RetryExcErr: "RETRY_EXC_ERR", RNRRetryExcErr: "RNR_RETRY_EXC_ERR",
	RemAbortErr: "REM_ABORT_ERR", FatalErr: "FATAL_ERR", RespTimeoutErr: "RESP_TIMEOUT_ERR", GeneralErr: "GENERAL_ERR",
}

func (s Status) String() string { return name(statusNames, "Status", s) }

func (s Status) Error() string { return s.String() }

// WCOpcode says what completed.
type WCOpcode uint8

// The kinds of completion. Those of receives have the bit WCRecv.
const (
	WCSend         WCOpcode = 0
	WCWrite        WCOpcode = 1
	WCRead         WCOpcode = 2
	WCCompareSwap  WCOpcode = 3
	WCFetchAdd     WCOpcode = 4
	WCBindMW       WCOpcode = 5
	WCLocalInv     WCOpcode = 6
	WCTSO          WCOpcode = 7
	WCFlush        WCOpcode = 8
	WCAtomicWrite  WCOpcode = 9
	WCRecv         WCOpcode = 128
	WCRecvWriteImm WCOpcode = 129
)

var wcOpcodeNames = map[WCOpcode]string{
	WCSend: "SEND", WCWrite: "RDMA_WRITE", WCRead: "RDMA_READ", WCCompareSwap: "COMP_SWAP", WCFetchAdd: "FETCH_ADD",
	WCBindMW: "BIND_MW", WCLocalInv: "LOCAL_INV", WCAtomicWrite: "ATOMIC_WRITE", WCFlush: "FLUSH", WCTSO: "TSO",
	WCRecv: "RECV", WCRecvWriteImm: "RECV_RDMA_WITH_IMM",
}

func (o WCOpcode) String() string { return name(wcOpcodeNames, "WCOpcode", o) }

// WCFlags say what a completion carries.
type WCFlags uint16

// The flags of a completion.
const (
	WCGRH      WCFlags = 1 << 0 // the buffer starts with GRHSize bytes of header
	WCWithImm  WCFlags = 1 << 1
	WCIPCsumOK WCFlags = 1 << 2 // a frame is TCP or UDP, and its checksums are right
	WCWithInv  WCFlags = 1 << 3
)

// EventType is the kind of an asynchronous event.
type EventType uint8

// The events that the device raises.
const (
	EventCQErr          EventType = 0  // the CQ overran
	EventQPFatal        EventType = 1  // the QP failed with no request to report it on
	EventQPReqErr       EventType = 2  // the peer sent an invalid request
	EventQPAccessErr    EventType = 3  // the peer went beyond its rights
	EventCommEst        EventType = 4  // a first request reached a QP in RTR
	EventSQDrained      EventType = 5  // a QP in SQD has no request in flight
	EventPortActive     EventType = 9  // the interface has come up
	EventPortErr        EventType = 10 // it has gone down, or lost its carrier
	EventSRQLimit       EventType = 15 // the SRQ fell below its limit
	EventLastWQEReached EventType = 16 // a failed QP will take no more from its SRQ
	EventGIDChange      EventType = 18 // the interface has gained or lost an address

	// Only an injected fault gives these.
	EventPathMig          EventType = 6
	EventPathMigErr       EventType = 7
	EventDeviceFatal      EventType = 8
	EventLIDChange        EventType = 11
	EventPKeyChange       EventType = 12
	EventSMChange         EventType = 13
	EventSRQErr           EventType = 14
	EventClientReregister EventType = 17
	EventWQFatal          EventType = 19
)

var eventNames = map[EventType]string{
	EventCQErr: "CQ_ERR", EventQPFatal: "QP_FATAL", EventQPReqErr: "QP_REQ_ERR", EventQPAccessErr: "QP_ACCESS_ERR",
	EventCommEst: "COMM_EST", EventSQDrained: "SQ_DRAINED", EventSRQLimit: "SRQ_LIMIT_REACHED",
	EventLastWQEReached: "QP_LAST_WQE_REACHED", EventPortActive: "PORT_ACTIVE", EventPortErr: "PORT_ERR", EventGIDChange: "GID_CHANGE",
	EventPathMig: "PATH_MIG", EventPathMigErr: "PATH_MIG_ERR", EventDeviceFatal: "DEVICE_FATAL", EventLIDChange: "LID_CHANGE",
	EventPKeyChange: "PKEY_CHANGE", EventSMChange: "SM_CHANGE", EventSRQErr: "SRQ_ERR", EventClientReregister: "CLIENT_REREGISTER",
	EventWQFatal: "WQ_FATAL",
}

func (e EventType) String() string { return name(eventNames, "EventType", e) }
