package view

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/internal/trace"
)

// Hosts send each other messages, with clocks that are set apart and run at different rates.
func TestArrowsPointForwardWhateverTheClocks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const hosts = 3
		offsets := rapid.SliceOfN(rapid.SampledFrom([]int64{0, 0, 700, -5e6, 3600e9}), hosts, hosts).Draw(t, "offsets")
		rates := rapid.SliceOfN(rapid.SampledFrom([]float64{1, 1, 1.001, 0.9}), hosts, hosts).Draw(t, "rates")
		job, now, sent := &Job{Processes: make([]Process, hosts)}, int64(0), map[[2]int]uint16{}
		record := func(kind trace.Kind, host, peer int, msn uint16) {
			now += rapid.SampledFrom([]int64{2, 500, 1e6}).Draw(t, "pause")
			stamp := trace.Stamp{Time: 1.7e18 + offsets[host] + int64(float64(now)*rates[host])}
			job.Entries = append(job.Entries, Entry{Process: host, Record: trace.Record{
				Stamp: stamp, Kind: kind, QPN: uint32(10*host + peer + 1), Peer: uint32(10*peer + host + 1), MSN: msn, Count: 1,
			}})
		}
		messages := rapid.IntRange(1, 40).Draw(t, "messages")
		for range messages {
			from, to := rapid.IntRange(0, hosts-1).Draw(t, "from"), rapid.IntRange(0, hosts-1).Draw(t, "to")
			msn := sent[[2]int{from, to}] % 4 // as if the QPs were often reset
			sent[[2]int{from, to}]++
			record(trace.PostSend, from, to, msn)
			record(trace.Arrived, to, from, msn)
		}
		slices.SortFunc(job.Entries, func(a, b Entry) int { return cmp.Compare(a.Time, b.Time) })

		var out bytes.Buffer
		var timeline struct{ TraceEvents []event }
		require.NoError(t, job.Perfetto(&out))
		require.NoError(t, json.Unmarshal(out.Bytes(), &timeline))
		starts, ends, last := map[int]float64{}, 0, map[int64]float64{}
		for _, e := range timeline.TraceEvents {
			switch e.Phase {
			case "X":
				require.GreaterOrEqual(t, e.Micros, last[e.Thread], "a track keeps its order")
				last[e.Thread] = e.Micros + e.Duration
				if slices.Equal(rates, []float64{1, 1, 1}) && len(sent) == hosts*hosts {
					require.Less(t, e.Micros, 3*float64(now)/1e3+10, "the gap between the clocks is closed")
				}
			case "s":
				starts[e.ID] = e.Micros
			case "f":
				require.Greater(t, e.Micros, starts[e.ID])
				ends++
			}
		}
		require.Equal(t, messages, ends)
	})
}
