package verbs

import (
	"math/bits"
	"strconv"
	"strings"
)

// QPType is a queue pair's transport.
type QPType uint8

// The transports.
const (
	RC QPType = 2 // reliable, connected
	UC QPType = 3 // unreliable, connected
	UD QPType = 4 // unreliable datagrams

	RawPacket QPType = 8 // whole Ethernet frames

	XRCSend QPType = 9  // the requester of RC alone; each request names an SRQ
	XRCRecv QPType = 10 // its peer, which belongs to an XRC domain
)

var qpTypeNames = map[QPType]string{RC: "RC", UC: "UC", UD: "UD", RawPacket: "RAW_PACKET", XRCSend: "XRC_SEND", XRCRecv: "XRC_RECV"}

func (t QPType) String() string { return name(qpTypeNames, "QPType", t) }

// QPState is a queue pair's state.
type QPState uint8

// The states.
const (
	StateReset QPState = iota
	StateInit          // takes receives
	StateRTR           // ready to receive
	StateRTS           // ready to send
	StateSQD           // send queue draining: new requests wait
	StateSQE           // a UC or UD send failed: sends flush, receives go on
	StateErr           // everything flushes
)

var stateNames = map[QPState]string{
	StateReset: "RESET", StateInit: "INIT", StateRTR: "RTR", StateRTS: "RTS",
	StateSQD: "SQD", StateSQE: "SQE", StateErr: "ERR",
}

func (s QPState) String() string { return name(stateNames, "QPState", s) }

// MTU is a path's packet size. It bounds datagrams and paces sequence numbers.
type MTU uint8

// The packet sizes.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Bytes returns the size that m stands for.
func (m MTU) Bytes() int { return 128 << m }

// QPCap is the size of a queue pair's queues and requests.
type QPCap struct {
	MaxSendWR  uint32
	MaxRecvWR  uint32
	MaxSendSGE uint32
	MaxRecvSGE uint32
	MaxInline  uint32
}

// QPAttr holds a queue pair's attributes, as ibv_modify_qp(3) describes them.
type QPAttr struct {
	State    QPState
	CurState QPState
	Cap      QPCap

	Port      uint8
	PKeyIndex uint16
	Access    Access // the remote operations that the QP serves
	QKey      uint32

	AH      AHAttr
	PathMTU MTU
	DestQPN uint32
	RQPSN   uint32
	SQPSN   uint32

	MaxRdAtomic     uint8 // reads and atomics in flight from here
	MaxDestRdAtomic uint8 // and to here

	Timeout     uint8 // 4.096 µs << Timeout for each try; 0 is for ever
	RetryCount  uint8
	RNRRetry    uint8 // 7 is for ever
	MinRNRTimer uint8

	NotifySQDrained bool // raise EventSQDrained after a move to StateSQD
	SQDraining      bool // in a query: requests are still in flight

	RateLimit uint32 // kbit/s; 0 leaves the device's setting in force
}

// QPAttrMask selects fields of a QPAttr.
type QPAttrMask uint32

// The selectors. The device has one path, so it refuses AttrAltPath and
// ignores AttrPathMigState.
const (
	AttrState QPAttrMask = 1 << iota
	AttrCurState
	AttrNotifySQDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrAH
	AttrPathMTU
	AttrTimeout
	AttrRetryCount
	AttrRNRRetry
	AttrRQPSN
	AttrMaxRdAtomic
	AttrAltPath
	AttrMinRNRTimer
	AttrSQPSN
	AttrMaxDestRdAtomic
	AttrPathMigState
	AttrCap
	AttrDestQPN
	AttrRateLimit QPAttrMask = 1 << 25
)

var attrNames = [32]string{
	"STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY", "AV", "PATH_MTU",
	"TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC", "ALT_PATH", "MIN_RNR_TIMER", "SQ_PSN",
	"MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP", "DEST_QPN", 25: "RATE_LIMIT",
}

// String lists the selectors by their names in C.
func (m QPAttrMask) String() string {
	var names []string
	for ; m != 0; m &= m - 1 {
		bit := bits.TrailingZeros32(uint32(m))
		if attrNames[bit] == "" {
			names = append(names, "1<<"+strconv.Itoa(bit))
		} else {
			names = append(names, "IBV_QP_"+attrNames[bit])
		}
	}
	return strings.Join(names, "|")
}

// SRQAttr holds a shared receive queue's attributes.
type SRQAttr struct {
	MaxWR  uint32
	MaxSGE uint32
	// Limit, if not zero, raises EventSRQLimit once when fewer receives remain.
	Limit uint32
}
