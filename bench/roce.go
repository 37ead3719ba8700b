package main

import "github.com/tcpverbs/tcpverbs/bench/internal/probe"

func roceRows() []row {
	ours := func(test string, size int) probe.Probe {
		return probe.Perftest{Test: test, Size: size, Settings: probe.RoCE}.Probe()
	}
	return []row{
		{"send-lat", "`ib_send_lat`, 64 B", "bare spinning UDP", delay, p50(ours("ib_send_lat", 64)), p50(probe.UDP("spin", 64)), 1.4, 1.15},
		{"write-1m", "`ib_write_bw`, 1 MiB", "bare UDP, with offloads", throughput, bandwidth(ours("ib_write_bw", mib)), bandwidth(probe.UDP("stream", mib)), 0.4, 0.7},
		{"send-64", "`ib_send_bw`, 64 B", "tcpverbs on TCP", messages, rate(ours("ib_send_bw", 64)), rate(perftest("ib_send_bw", 64)), 0.2, 0.5},
	}
}
