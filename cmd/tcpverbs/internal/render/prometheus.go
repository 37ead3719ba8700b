package render

import (
	"fmt"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
)

// PrometheusType is the media type of what Prometheus returns.
const PrometheusType = "text/plain; version=0.0.4; charset=utf-8"

// qpMetrics are kept for good. A name that ends in _total is a counter's.
var qpMetrics = []struct {
	name, help string
	value      func(*stat.QP) any
}{
	{"connections", "Open connections.", func(q *stat.QP) any { return q.Connections }},
	{"send_queued", "Requests posted and not yet finished.", func(q *stat.QP) any { return q.SendQueued }},
	{"send_capacity", "Size of the send queue.", func(q *stat.QP) any { return q.SendCapacity }},
	{"recv_queued", "Receives posted and not yet used.", func(q *stat.QP) any { return q.RecvQueued }},
	{"recv_capacity", "Size of the receive queue.", func(q *stat.QP) any { return q.RecvCapacity }},
	{"sent_messages_total", "Messages sent.", func(q *stat.QP) any { return q.SentMessages }},
	{"sent_bytes_total", "Payload bytes sent.", func(q *stat.QP) any { return q.SentBytes }},
	{"received_messages_total", "Messages received.", func(q *stat.QP) any { return q.ReceivedMessages }},
	{"received_bytes_total", "Payload bytes received.", func(q *stat.QP) any { return q.ReceivedBytes }},
	{"rnr_waits_total", "Times the peer had no receive posted.", func(q *stat.QP) any { return q.RNRWaits }},
	{"rnr_refusals_total", "Times this QP had no receive posted.", func(q *stat.QP) any { return q.RNRRefusals }},
	{"dropped_total", "Unreliable messages dropped.", func(q *stat.QP) any { return q.Dropped }},
	{"reconnects_total", "Broken connections resumed.", func(q *stat.QP) any { return q.Reconnects }},
	{"zerocopy_sends_total", "Sends made without a copy.", func(q *stat.QP) any { return q.ZeroCopySends }},
	{"tcp_rtt_seconds", "TCP's smoothed round-trip time.", func(q *stat.QP) any { return float64(q.TCP.RTTMicros) / 1e6 }},
	{"tcp_window_segments", "TCP's congestion window.", func(q *stat.QP) any { return q.TCP.Window }},
	{"tcp_retransmits_total", "Segments retransmitted on the present connection.", func(q *stat.QP) any { return q.TCP.Retransmits }},
	{"roce_resent_total", "RoCE packets sent again.", func(q *stat.QP) any { return q.RoCE.Resent }},
	{"roce_timeouts_total", "Times a RoCE peer did not answer in time.", func(q *stat.QP) any { return q.RoCE.Timeouts }},
	{"roce_bad_packets_total", "RoCE packets that were malformed, out of place or from a stranger.", func(q *stat.QP) any { return q.RoCE.BadPackets }},
	{"roce_cnps_sent_total", "Congestion notifications sent.", func(q *stat.QP) any { return q.RoCE.CNPsSent }},
	{"roce_cnps_received_total", "Congestion notifications received.", func(q *stat.QP) any { return q.RoCE.CNPsReceived }},
}

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// label returns a label's quoted value.
func label(s string) string { return `"` + labelEscaper.Replace(diag.Escape(s)) + `"` }

// Prometheus returns the report in Prometheus' text format.
func Prometheus(r collect.Report) string {
	type series struct {
		labels string
		qp     *stat.QP
	}
	var all []series
	for _, p := range r.Processes {
		for _, d := range p.Devices {
			for i, q := range d.QPs {
				labels := fmt.Sprintf(`pid="%d",command=%s,addr=%s,qpn="%s"`, p.PID, label(p.Command), label(d.Addr), qpn(q.QPN))
				all = append(all, series{labels, &d.QPs[i]})
			}
		}
	}

	var out strings.Builder
	family := func(name, help string) string {
		name, kind := "tcpverbs_"+name, "gauge"
		if strings.HasSuffix(name, "_total") {
			kind = "counter"
		}
		fmt.Fprintf(&out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)
		return name
	}
	name := family("processes", "Processes that were read.")
	fmt.Fprintln(&out, name, len(r.Processes))
	name = family("unread_processes", "Processes that use tcpverbs and could not be read.")
	fmt.Fprintln(&out, name, len(r.Unread))
	name = family("qp_info", "A QP's type, state, peer and link.")
	for _, s := range all {
		fmt.Fprintf(&out, "%s{%s,type=%s,state=%s,peer_addr=%s,peer_qpn=\"%s\",link=%s} 1\n",
			name, s.labels, label(s.qp.Type), label(s.qp.State), label(s.qp.PeerAddr), qpn(s.qp.PeerQPN), label(s.qp.Link))
	}
	for _, m := range qpMetrics {
		name = family("qp_"+m.name, m.help)
		for _, s := range all {
			fmt.Fprintf(&out, "%s{%s} %v\n", name, s.labels, m.value(s.qp))
		}
	}
	return out.String()
}
