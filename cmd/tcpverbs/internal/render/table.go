// Package render writes a report of running processes as a table, or for
// Prometheus. Text in a report is another process's, and is escaped here.
package render

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Table returns a table of QPs for each device. Given an earlier report, it
// adds each device's rates since then.
func Table(r collect.Report, earlier *collect.Report) string {
	var blocks []string
	for _, p := range r.Processes {
		for _, d := range p.Devices {
			title := diag.Escape(fmt.Sprintf("%s, pid %d: %s at %s, io %s, %s", p.Command, p.PID, d.Name, d.Addr, d.IO, countQPs(len(d.QPs))))
			if d.BadPackets != 0 {
				title += fmt.Sprintf(", %d bad packets", d.BadPackets)
			}
			if earlier != nil {
				title += "\n" + rates(p.PID, d, earlier, r.Time.Sub(earlier.Time))
			}
			blocks = append(blocks, title+"\n"+qpRows(d.QPs)+flowRows(d.Flows))
		}
	}
	for _, u := range r.Unread {
		blocks = append(blocks, fmt.Sprintf("pid %d cannot be read: %s\n", u.PID, diag.Escape(u.Reason)))
	}
	if len(blocks) == 0 {
		return "No process is using tcpverbs.\n"
	}
	return strings.Join(blocks, "\n")
}

func countQPs(n int) string {
	if n == 1 {
		return "1 QP"
	}
	return strconv.Itoa(n) + " QPs"
}

func qpRows(qps []stat.QP) string {
	if len(qps) == 0 {
		return ""
	}
	var out strings.Builder
	w := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "QPN\tTYPE\tSTATE\tPEER\tLINK\tSQ\tRQ\tSENT\tBYTES\tRCVD\tBYTES\tRNR\tRECONN\tRTT\tCWND\tRETRANS")
	for _, q := range qps {
		peer, tcp := "-", "-\t-\t-"
		if q.PeerAddr != "" {
			peer = diag.Escape(q.PeerAddr) + "/" + qpn(q.PeerQPN)
		}
		if q.TCP != (stat.TCP{}) {
			tcp = fmt.Sprintf("%s\t%d\t%d", micros(q.TCP.RTTMicros), q.TCP.Window, q.TCP.Retransmits)
		} else if q.Link == string(verbs.LinkRoCE) {
			tcp = fmt.Sprintf("-\t-\t%d", q.RoCE.Resent)
		}
		link := diag.Escape(cmp.Or(q.Link, "-"))
		if q.Connections > 1 && q.Type != verbs.UD.String() {
			link += fmt.Sprint("*", q.Connections)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%d/%d\t%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\n",
			qpn(q.QPN), diag.Escape(q.Type), diag.Escape(q.State), peer, link, max(q.SendQueued, q.SendSlots), q.SendCapacity, recvDepth(q),
			short(q.SentMessages), short(q.SentBytes), short(q.ReceivedMessages), short(q.ReceivedBytes),
			short(q.RNRWaits)+"/"+short(q.RNRRefusals), q.Reconnects, tcp)
	}
	_ = w.Flush() // a Builder takes everything
	for _, q := range qps {
		if q.Dropped != 0 {
			fmt.Fprintf(&out, "%s dropped: %d\n", qpn(q.QPN), q.Dropped)
		}
		if q.RoCE.BadPackets != 0 {
			fmt.Fprintf(&out, "%s bad packets: %d\n", qpn(q.QPN), q.RoCE.BadPackets)
		}
		if q.TCP.NoOptionRoom != 0 {
			fmt.Fprintf(&out, "%s segments with no room for the TCP option: %d\n", qpn(q.QPN), q.TCP.NoOptionRoom)
		}
		if q.LastError != "" {
			fmt.Fprintf(&out, "%s last error: %s\n", qpn(q.QPN), diag.Escape(q.LastError))
		}
	}
	return out.String()
}

func flowRows(flows []stat.Flow) string {
	var out strings.Builder
	for _, f := range flows {
		fmt.Fprintf(&out, "%s flow %s: %s frames, %s bytes\n", qpn(f.QPN), diag.Escape(f.Rule), short(f.Packets), short(f.Bytes))
	}
	return out.String()
}

// recvDepth leaves out the capacity of a QP that has none, being on an SRQ.
func recvDepth(q stat.QP) string {
	if q.RecvCapacity == 0 {
		return strconv.Itoa(q.RecvQueued)
	}
	return fmt.Sprintf("%d/%d", q.RecvQueued, q.RecvCapacity)
}

// rates adds up what each QP has moved since the earlier report, so that a QP
// that comes or goes does not upset the sum.
func rates(pid int, d stat.Device, earlier *collect.Report, elapsed time.Duration) string {
	before := map[uint32]stat.QP{}
	for _, p := range earlier.Processes {
		for _, old := range p.Devices {
			if p.PID == pid && old.Addr == d.Addr {
				for _, q := range old.QPs {
					before[q.QPN] = q
				}
			}
		}
	}
	rate := func(counter func(stat.QP) uint64) string {
		var sum uint64
		for _, q := range d.QPs {
			sum += counter(q) - min(counter(before[q.QPN]), counter(q))
		}
		return short(uint64(float64(sum) / elapsed.Seconds()))
	}
	return fmt.Sprintf("each second: sent %s messages, %s bytes; received %s messages, %s bytes",
		rate(func(q stat.QP) uint64 { return q.SentMessages }), rate(func(q stat.QP) uint64 { return q.SentBytes }),
		rate(func(q stat.QP) uint64 { return q.ReceivedMessages }), rate(func(q stat.QP) uint64 { return q.ReceivedBytes }))
}

func qpn(n uint32) string { return fmt.Sprintf("0x%06x", n) }

func micros(us int64) string {
	if us < 10000 {
		return strconv.FormatInt(us, 10) + "us"
	}
	return strconv.FormatInt(us/1000, 10) + "ms"
}

// short writes a count in at most five characters, with powers of 1,000.
func short(n uint64) string {
	if n < 100000 {
		return strconv.FormatUint(n, 10)
	}
	v, prefixes := float64(n)/1000, "kMGTPE"
	for v >= 999.5 {
		v, prefixes = v/1000, prefixes[1:]
	}
	return strconv.FormatFloat(v, 'g', 3, 64) + prefixes[:1]
}
