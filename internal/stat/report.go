// Package stat lets "tcpverbs stat" see into a running process. The process
// listens on an abstract Unix socket, and answers each connection from its own
// user or root with one Process in JSON. Package collect is the other end.
package stat

import (
	"net/netip"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// The JSON names below are those of "tcpverbs stat --json", and are kept for good.

// A Process is one program that has a device open.
type Process struct {
	PID     int      `json:"pid"`
	UID     uint32   `json:"uid"`
	Command string   `json:"command"`
	Devices []Device `json:"devices"`
}

// A Device is one open device, which is one ibv_context.
type Device struct {
	Name    string  `json:"name"`
	Addr    string  `json:"addr"`
	IO      string  `json:"io"`
	Traffic Traffic `json:"traffic"` // of its closed QPs too
	QPs     []QP    `json:"qps"`
	Flows   []Flow  `json:"flows,omitempty"`

	BadPackets uint64 `json:"bad_packets"` // on the RoCE wire, and for no QP
}

// A Flow is a steering rule of a raw packet QP, and the frames that it has taken.
type Flow struct {
	QPN     uint32 `json:"qpn"`
	Rule    string `json:"rule"`
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// QP is the JSON form of [verbs.QPStats].
type QP struct {
	QPN         uint32 `json:"qpn"`
	Type        string `json:"type"`
	State       string `json:"state"`
	PeerAddr    string `json:"peer_addr"`
	PeerQPN     uint32 `json:"peer_qpn"`
	Connections int    `json:"connections"`
	Link        string `json:"link"`

	SendQueued   int    `json:"send_queued"`
	SendSlots    int    `json:"send_slots"`
	SendCapacity uint32 `json:"send_capacity"`
	RecvQueued   int    `json:"recv_queued"`
	RecvCapacity uint32 `json:"recv_capacity"`

	SentMessages     uint64 `json:"sent_messages"`
	SentBytes        uint64 `json:"sent_bytes"`
	ReceivedMessages uint64 `json:"received_messages"`
	ReceivedBytes    uint64 `json:"received_bytes"`

	RNRWaits      uint64 `json:"rnr_waits"`
	RNRRefusals   uint64 `json:"rnr_refusals"`
	Dropped       uint64 `json:"dropped"`
	Reconnects    uint64 `json:"reconnects"`
	ZeroCopySends uint64 `json:"zerocopy_sends"`
	LastError     string `json:"last_error"`

	TCP  TCP  `json:"tcp"`
	RoCE RoCE `json:"roce"`
}

// RoCE is the JSON form of [verbs.RoCEStats].
type RoCE struct {
	Resent       uint64 `json:"resent"`
	Timeouts     uint64 `json:"timeouts"`
	BadPackets   uint64 `json:"bad_packets"`
	CNPsSent     uint64 `json:"cnps_sent"`
	CNPsReceived uint64 `json:"cnps_received"`
}

// TCP is the JSON form of [verbs.TCPStats].
type TCP struct {
	RTTMicros         int64  `json:"rtt_us"`
	Window            uint32 `json:"window_segments"`
	Retransmits       uint32 `json:"retransmits"`
	CongestionControl string `json:"congestion_control"`
	Multipath         bool   `json:"multipath"`
	NoOptionRoom      uint32 `json:"no_option_room"`
}

func newDevice(s Snapshot) Device {
	d := Device{Name: s.Device, Addr: s.Addr, IO: s.IO, Traffic: s.Traffic, Flows: s.Flows, BadPackets: s.BadPackets, QPs: make([]QP, len(s.QPs))}
	for i := range s.QPs {
		d.QPs[i] = newQP(&s.QPs[i])
	}
	return d
}

func newQP(s *verbs.QPStats) QP {
	q := QP{
		QPN: s.QPN, Type: s.Type.String(), State: s.State.String(), PeerQPN: s.PeerQPN, Connections: s.Connections, Link: string(s.Link),
		SendQueued: s.SendQueued, SendSlots: s.SendSlots, SendCapacity: s.Cap.MaxSendWR, RecvQueued: s.RecvQueued, RecvCapacity: s.Cap.MaxRecvWR,
		SentMessages: s.SentMessages, SentBytes: s.SentBytes, ReceivedMessages: s.ReceivedMessages, ReceivedBytes: s.ReceivedBytes,
		RNRWaits: s.RNRWaits, RNRRefusals: s.RNRRefusals, Dropped: s.Dropped, Reconnects: s.Reconnects,
		ZeroCopySends: s.ZeroCopySends, LastError: s.LastError, RoCE: RoCE(s.RoCE),
		TCP: TCP{
			RTTMicros: s.TCP.RTT.Microseconds(), Window: s.TCP.Window, Retransmits: s.TCP.Retransmits,
			CongestionControl: s.TCP.CongestionControl, Multipath: s.TCP.Multipath, NoOptionRoom: s.TCP.NoOptionRoom,
		},
	}
	if s.PeerGID != (verbs.GID{}) {
		q.PeerAddr = netip.AddrFrom16(s.PeerGID).Unmap().String()
	}
	return q
}
