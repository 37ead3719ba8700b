package verbs

// Opcode is the operation of a send work request.
type Opcode uint8

// The operations. RC takes all but OpTSO, and XRCSend those but OpFlush. UC takes the sends, the writes and the
// two that act on memory windows. UD takes OpSend and OpSendImm, and RawPacket OpSend and OpTSO.
const (
	OpWrite       Opcode = 0
	OpWriteImm    Opcode = 1
	OpSend        Opcode = 2
	OpSendImm     Opcode = 3
	OpRead        Opcode = 4
	OpCompareSwap Opcode = 5
	OpFetchAdd    Opcode = 6
	OpLocalInv    Opcode = 7
	OpBindMW      Opcode = 8
	OpSendInv     Opcode = 9
	OpTSO         Opcode = 10
	OpFlush       Opcode = 14
	OpAtomicWrite Opcode = 15
)

var opcodeNames = map[Opcode]string{
	OpWrite: "RDMA_WRITE", OpWriteImm: "RDMA_WRITE_WITH_IMM", OpSend: "SEND", OpSendImm: "SEND_WITH_IMM",
	OpRead: "RDMA_READ", OpCompareSwap: "ATOMIC_CMP_AND_SWP", OpFetchAdd: "ATOMIC_FETCH_AND_ADD",
	OpLocalInv: "LOCAL_INV", OpBindMW: "BIND_MW", OpSendInv: "SEND_WITH_INV", OpAtomicWrite: "ATOMIC_WRITE", OpFlush: "FLUSH", OpTSO: "TSO",
}

func (o Opcode) String() string { return name(opcodeNames, "Opcode", o) }

// SendFlags modify a send work request.
type SendFlags uint32

const (
	// SendFence holds the request until earlier reads and atomics complete.
	SendFence SendFlags = 1 << 0
	// SendSignaled asks for a completion on success. A failure always has one.
	SendSignaled SendFlags = 1 << 1
	// SendSolicited wakes a receiver that armed its CQ for solicited messages.
	SendSolicited SendFlags = 1 << 2
	// SendIPCsum fills in the IP, TCP and UDP checksums of a raw packet QP's frame.
	SendIPCsum SendFlags = 1 << 4
	// SendVLAN puts the tag SendWR.VLAN into it.
	SendVLAN SendFlags = 1 << 7
)

// SGE is a scatter-gather element: a range of a registered memory region.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// SendWR is a work request for a send queue. Posting copies it, so it may be
// reused at once; the memory that SGList names is in use until it completes.
type SendWR struct {
	ID     uint64 // returned in the completion
	Opcode Opcode
	Flags  SendFlags

	// SGList is the payload of a send or write, or where the result of a read
	// or an atomic goes.
	SGList []SGE
	// Inline, if not nil, is the payload of a send or write, in place of
	// SGList. It needs no registration, and is copied during the post.
	Inline []byte

	RemoteAddr uint64 // the target of a write, read or atomic
	RKey       uint32 // the key that covers RemoteAddr

	Imm            uint32 // for OpSendImm and OpWriteImm
	InvalidateRKey uint32 // for OpSendInv and OpLocalInv

	CompareAdd uint64 // what OpFetchAdd adds, or OpCompareSwap compares with
	Swap       uint64 // what OpCompareSwap or OpAtomicWrite stores

	Dest Dest  // where a datagram goes
	Bind *Bind // for OpBindMW

	SRQN  uint32 // on XRCSend: the number of the SRQ that the request is for
	Flush Flush  // for OpFlush, from RemoteAddr on

	TSO  *TSO   // for OpTSO
	VLAN uint16 // for SendVLAN
}

// Flush asks that earlier writes to a range be visible, or lasting, before it completes.
type Flush struct {
	Length      uint64
	Placement   Access // AccessFlushGlobal, AccessFlushPersistent or both
	WholeRegion bool
}

// RecvWR is a work request for a receive queue.
type RecvWR struct {
	ID     uint64 // returned in the completion
	SGList []SGE
}

// Dest is the destination of a datagram.
type Dest struct {
	GID GID
	QPN uint32 // MulticastQPN for a multicast GID
	// QKey must equal the receiver's. If its top bit is set, the sending QP's
	// own is used.
	QKey         uint32
	TrafficClass uint8
	SL           uint8
	SGIDIndex    uint8
}

// MulticastQPN is the QP number of every multicast destination.
const MulticastQPN = 0xFFFFFF

// Bind describes the binding of a memory window to part of a region.
type Bind struct {
	WindowKey uint32 // the window's present key
	NewKey    uint32 // its key from now on; only the low 8 bits may differ
	RegionKey uint32 // the LKey of a region that has AccessMWBind
	Addr      uint64
	Length    uint64 // 0 unbinds a window of type 1
	Access    Access
}

// MWType is the type of a memory window.
type MWType uint8

const (
	// MWType1 serves every QP of its protection domain, and can be bound again.
	MWType1 MWType = 1
	// MWType2 serves the QP that bound it, until it is invalidated.
	MWType2 MWType = 2
)

// Access is a set of rights to memory. Reading locally is always allowed.
type Access uint32

// The rights, and the flags that go with them at registration.
const (
	AccessLocalWrite      Access = 1 << 0
	AccessRemoteWrite     Access = 1 << 1 // needs AccessLocalWrite
	AccessRemoteRead      Access = 1 << 2
	AccessRemoteAtomic    Access = 1 << 3 // needs AccessLocalWrite
	AccessMWBind          Access = 1 << 4
	AccessZeroBased       Access = 1 << 5 // addresses count from the start of the range
	AccessOnDemand        Access = 1 << 6 // the range may have unmapped holes
	AccessHugeTLB         Access = 1 << 7 // accepted; it changes nothing
	AccessFlushGlobal     Access = 1 << 8
	AccessFlushPersistent Access = 1 << 9  // such a flush writes a mapped file's pages to its storage
	AccessRelaxedOrdering Access = 1 << 20 // with lanes, long writes may pass one another

	// AccessRemote is every remote right, with the local one that they need.
	AccessRemote = AccessLocalWrite | AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic
)
