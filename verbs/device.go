package verbs

import "time"

// DeviceAttr holds a device's identity and limits.
type DeviceAttr struct {
	GUID      uint64
	Interface string  // the network interface that has the device's address
	SpeedMbps int     // that interface's speed, or a guess where it has none
	MAC       [6]byte // that interface's
	MTU       MTU     // the largest datagram

	MaxMessage uint32
	MaxInline  int
	MaxSGE     int
	MaxWR      int // in a send or receive queue
	MaxCQE     int
	// MaxRdAtomic bounds the reads and atomics in flight each way on a QP.
	MaxRdAtomic int
	// These are lower than MaxWR and MaxSGE only on a device that poses as a card.
	MaxSRQWR, MaxSRQSGE, MaxReadSGE int
	MaxMRSize                       uint64

	MaxQP, MaxCQ, MaxPD, MaxMR, MaxMW, MaxSRQ, MaxAH int
	// MaxMcastAttach bounds the attachments of QPs to groups, in all.
	MaxMcastAttach int
	MaxDM          int // bytes of device memory

	// The limits of raw packet QPs, which are 0 on a device that has a key.
	MaxFlow, MaxWQ, MaxIndirectionTables, MaxIndirectionTableSize, MaxTSO int
}

// PortAttr is the state of a device's port, which follows its interface.
type PortAttr struct {
	Active    bool
	SpeedMbps int   // the interface's speed, or a guess where it has none
	GIDs      []GID // by index; zero where an entry is empty
}

// QPStats is a snapshot of a queue pair and its connection.
type QPStats struct {
	QPN   uint32
	Type  QPType
	State QPState

	PeerGID     GID    // zero for UD, and before RTR
	PeerQPN     uint32 // likewise
	Connections int    // open ones: at most one, but for UD and lanes
	Link        Link   // what those are, or else what the last one was

	Cap        QPCap
	SendQueued int // requests posted and not yet finished
	SendSlots  int // those, and the finished ones whose slots no polled completion has freed
	RecvQueued int // receives posted and not yet used, here or in the SRQ

	// The payload that left and arrived. Writes and sends count where they
	// complete; a read or atomic counts as a message each way, and its result
	// as bytes from responder to requester.
	SentMessages     uint64
	SentBytes        uint64
	ReceivedMessages uint64
	ReceivedBytes    uint64

	RNRWaits      uint64 // times the peer had no receive for us
	RNRRefusals   uint64 // times we had none for the peer
	Dropped       uint64 // unreliable messages dropped here, either way
	Reconnects    uint64 // broken connections resumed
	ZeroCopySends uint64
	LastError     string // why the QP last failed, or empty

	TCP TCPStats // of one open TCP connection; zero if there is none

	RoCE RoCEStats // zero on the TCP wire
}

// RoCEStats counts what a QP has met on the RoCE wire.
type RoCEStats struct {
	Resent       uint64 // packets of requests and responses that were sent again
	Timeouts     uint64
	BadPackets   uint64 // malformed, out of place, or not from the peer
	CNPsSent     uint64 // congestion notifications
	CNPsReceived uint64
}

// Link names what carries a QP's traffic. It is empty before the first connection.
type Link string

// The links.
const (
	LinkTCP          Link = "tcp"
	LinkSharedMemory Link = "shm"
	LinkPacket       Link = "packet" // a packet socket
	LinkRoCE         Link = "roce"
	LinkBoth         Link = "tcp+shm" // a UD queue pair with peers of each kind
)

// TCPStats is the kernel's view of a connection.
type TCPStats struct {
	RTT               time.Duration
	Window            uint32 // the congestion window, in segments
	Retransmits       uint32
	CongestionControl string
	Multipath         bool
	NoOptionRoom      uint32 // data segments that had no room for the TCP option
}
