package testenv

import (
	"regexp"
	"strconv"
	"strings"
)

// Summary is the line that a device logs when it closes, at level info. It proves that traffic
// went through tcpverbs.
type Summary struct {
	PID, QPs                        uint64
	SentMessages, SentBytes         uint64
	ReceivedMessages, ReceivedBytes uint64
	Reconnects, ZerocopySends       uint64
	TCPLinks, SharedLinks           uint64
	IO                              string
}

// A summary may start in mid-line, after another writer's unfinished output.
var summaryLine = regexp.MustCompile(`tcpverbs: summary: (.*)`)

// Summaries returns every summary in a program's output.
func Summaries(output string) []Summary {
	var all []Summary
	for _, match := range summaryLine.FindAllStringSubmatch(output, -1) {
		var s Summary
		counters := map[string]*uint64{
			"pid": &s.PID, "qps": &s.QPs, "sent_messages": &s.SentMessages, "sent_bytes": &s.SentBytes,
			"received_messages": &s.ReceivedMessages, "received_bytes": &s.ReceivedBytes,
			"reconnects": &s.Reconnects, "zerocopy_sends": &s.ZerocopySends, "tcp_links": &s.TCPLinks, "shm_links": &s.SharedLinks,
		}
		for field := range strings.FieldsSeq(match[1]) {
			name, value, _ := strings.Cut(field, "=")
			if counter := counters[name]; counter != nil {
				*counter, _ = strconv.ParseUint(value, 10, 64)
			} else if name == "io" {
				s.IO = value
			}
		}
		all = append(all, s)
	}
	return all
}

// Total adds up the counters of every summary in a program's output. PID and IO are the last one's.
func Total(output string) Summary {
	var sum Summary
	for _, s := range Summaries(output) {
		sum.PID, sum.IO = s.PID, s.IO
		sum.TCPLinks += s.TCPLinks
		sum.SharedLinks += s.SharedLinks
		sum.QPs += s.QPs
		sum.SentMessages += s.SentMessages
		sum.SentBytes += s.SentBytes
		sum.ReceivedMessages += s.ReceivedMessages
		sum.ReceivedBytes += s.ReceivedBytes
		sum.Reconnects += s.Reconnects
		sum.ZerocopySends += s.ZerocopySends
	}
	return sum
}
