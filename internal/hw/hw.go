// Package hw has the counters that a ConnectX card shows in sysfs, as hw_counters.
package hw

import (
	"encoding/json"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// A Counter is an index into Counts. Ledgers store them by it, so new ones go last.
type Counter uint8

// The counters of the events that we have.
const (
	RxWrites Counter = iota
	RxReads
	RxAtomics
	OutOfBuffer
	RNRNaks
	OutOfSequence
	Duplicates
	SequenceNaks
	ImpliedNaks
	AckTimeouts
	ReqErrors
	ReqFlushes
	ReqInvalid
	ReqAccess
	ReqRetriesExceeded
	ReqRNRRetriesExceeded
	RespErrors
	RespFlushes
	RespLength
	RespAccess
	Marked
	CNPsSent
	CNPsHandled
	counters
)

// names are those of Linux's drivers/infiniband/hw/mlx5/counters.c.
var names = [counters]string{
	RxWrites: "rx_write_requests", RxReads: "rx_read_requests", RxAtomics: "rx_atomic_requests",
	OutOfBuffer: "out_of_buffer", RNRNaks: "rnr_nak_retry_err",
	OutOfSequence: "out_of_sequence", Duplicates: "duplicate_request",
	SequenceNaks: "packet_seq_err", ImpliedNaks: "implied_nak_seq_err", AckTimeouts: "local_ack_timeout_err",
	ReqErrors: "req_cqe_error", ReqFlushes: "req_cqe_flush_error", ReqInvalid: "req_remote_invalid_request", ReqAccess: "req_remote_access_errors",
	ReqRetriesExceeded: "req_transport_retries_exceeded", ReqRNRRetriesExceeded: "req_rnr_retries_exceeded",
	RespErrors: "resp_cqe_error", RespFlushes: "resp_cqe_flush_error", RespLength: "resp_local_length_error", RespAccess: "resp_remote_access_errors",
	Marked: "np_ecn_marked_roce_packets", CNPsSent: "np_cnp_sent", CNPsHandled: "rp_cnp_handled",
}

// Quiet names the card's other files there, which are always 0 here.
var Quiet = []string{
	"lifespan", "rx_dct_connect", "rx_icrc_encapsulated", "rp_cnp_ignored",
	"roce_adp_retrans", "roce_adp_retrans_to", "roce_slow_restart", "roce_slow_restart_cnps", "roce_slow_restart_trans",
}

// Counts has a value for each Counter. In JSON it is an object.
type Counts [counters]uint64

// Add adds other to c.
func (c *Counts) Add(other *Counts) {
	for i, n := range other {
		c[i] += n
	}
}

// SendFailed counts a send queue's completion with an error.
func (c *Counts) SendFailed(status verbs.Status) {
	c[ReqErrors]++
	switch status {
	case verbs.WRFlushErr:
		c[ReqFlushes]++
	case verbs.RemInvReqErr:
		c[ReqInvalid]++
	case verbs.RemAccessErr:
		c[ReqAccess]++
	case verbs.RetryExcErr:
		c[ReqRetriesExceeded]++
	case verbs.RNRRetryExcErr:
		c[ReqRNRRetriesExceeded]++
	default:
	}
}

// ReceiveFailed counts a receive's.
func (c *Counts) ReceiveFailed(status verbs.Status) {
	c[RespErrors]++
	if status == verbs.WRFlushErr {
		c[RespFlushes]++
	}
}

// ByName returns the values by the names of their files.
func (c Counts) ByName() map[string]uint64 {
	values := make(map[string]uint64, len(c))
	for i, n := range c {
		values[names[i]] = n
	}
	return values
}

// MarshalJSON implements json.Marshaler.
func (c Counts) MarshalJSON() ([]byte, error) { return json.Marshal(c.ByName()) }

// UnmarshalJSON implements json.Unmarshaler.
func (c *Counts) UnmarshalJSON(text []byte) error {
	var values map[string]uint64
	err := json.Unmarshal(text, &values)
	for i, name := range names {
		c[i] = values[name]
	}
	return err
}
