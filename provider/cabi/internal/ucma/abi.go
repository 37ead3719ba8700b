package ucma

// The commands and structs of <rdma/rdma_user_cm.h>, in the host's byte order
// except where a field is an array of bytes. All padding is spelled out, so that
// encoding/binary lays them out as C does.

const (
	cmdCreateID = iota
	cmdDestroyID
	cmdBindIP
	cmdResolveIP
	cmdResolveRoute
	cmdQueryRoute
	cmdConnect
	cmdListen
	cmdAccept
	cmdReject
	cmdDisconnect
	cmdInitQPAttr
	cmdGetEvent
	_ // GET_OPTION, which Linux does not serve either
	cmdSetOption
	cmdNotify
	cmdJoinIPMcast
	cmdLeaveMcast
	cmdMigrateID
	cmdResolveIBService = iota + 4 // after four for AF_IB
	cmdWriteEvent
)

const (
	psTCP = 0x0106
	psUDP = 0x0111

	levelID          = 0
	optionTOS        = 0
	optionReuseAddr  = 1
	optionAFOnly     = 2
	optionAckTimeout = 3
)

type header struct {
	Cmd     uint32
	In, Out uint16
}

type createID struct {
	UID, Response uint64
	PS            uint16
	QPType        uint8
	_             [5]byte
}

type destroyID struct {
	Response uint64
	ID       uint32
	_        uint32
}

type bindIP struct {
	Response uint64
	Addr     sockaddr
	ID       uint32
}

type resolveIP struct {
	Src, Dst      sockaddr
	ID, TimeoutMS uint32
}

type resolveRoute struct{ ID, TimeoutMS uint32 }

type query struct {
	Response   uint64
	ID, Option uint32
}

type pathRec struct {
	DGID, SGID         [16]byte
	DLID, SLID         [2]byte
	RawTraffic         uint32
	FlowLabel          [4]byte
	Reversible, MTU    uint32
	PKey               [2]byte
	HopLimit           uint8
	TrafficClass       uint8
	NumbPath, SL       uint8
	MTUSelector        uint8
	RateSelector, Rate uint8
	LifeTimeSelector   uint8
	LifeTime           uint8
	Preference         uint8
}

type queryRouteResp struct {
	NodeGUID    [8]byte
	Route       [2]pathRec
	Src, Dst    sockaddr
	NumPaths    uint32
	PortNum     uint8
	_           [3]byte
	DeviceIndex uint32
	_           uint32
}

type connParam struct {
	QPNum, QKey        uint32
	PrivateData        [256]byte
	PrivateDataLen     uint8
	SRQ                uint8
	ResponderResources uint8
	InitiatorDepth     uint8
	FlowControl        uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	Valid              uint8
}

type ahAttr struct {
	DGID         [16]byte
	FlowLabel    uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	_            uint8
	DLID         uint16
	SL           uint8
	SrcPathBits  uint8
	StaticRate   uint8
	IsGlobal     uint8
	PortNum      uint8
	_            uint8
}

type udParam struct {
	QPNum, QKey    uint32
	AH             ahAttr
	PrivateData    [256]byte
	PrivateDataLen uint8
	_              [7]byte
}

// connect and accept end where the ECE options begin, which older libraries
// leave off and our device has none of.
type connect struct {
	Param connParam
	ID    uint32
	_     uint32
}

type accept struct {
	UID   uint64
	Param connParam
	ID    uint32
	_     uint32
}

type listen struct{ ID, Backlog uint32 }

type reject struct {
	ID             uint32
	PrivateDataLen uint8
	Reason         uint8
	_              [2]byte
	PrivateData    [256]byte
}

type disconnect struct{ ID uint32 }

type initQPAttr struct {
	Response  uint64
	ID, State uint32
}

type qpAttr struct {
	Mask, State, CurState  uint32
	PathMTU, PathMigState  uint32
	QKey, RQPSN, SQPSN     uint32
	DestQPN, Access        uint32
	AH, AltAH              ahAttr
	Cap                    [5]uint32
	PKeyIndex, AltPKey     uint16
	NotifyDrained          uint8
	Draining               uint8
	MaxRdAtomic            uint8
	MaxDestRdAtomic        uint8
	MinRNRTimer, PortNum   uint8
	Timeout, RetryCount    uint8
	RNRRetry               uint8
	AltPortNum, AltTimeout uint8
	_                      [5]byte
}

type notifyCmd struct{ ID, Event uint32 }

type joinIPMcast struct {
	Response, UID uint64
	Addr          sockaddr
	ID            uint32
}

type getEvent struct{ Response uint64 }

type eventResp struct {
	UID       uint64
	ID, Event uint32
	Status    int32
	Param     [304]byte // a connParam or a udParam
	_         uint32
	ECE       [2]uint32
}

type writeEvent struct {
	ID, _, Event uint32
	Status       int32
	Arg          [8]byte
}

type setOption struct {
	Value                   uint64
	ID, Level, Name, Length uint32
}

type migrateID struct {
	Response uint64
	ID, FD   uint32
}
