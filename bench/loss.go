package main

import (
	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
	"github.com/tcpverbs/tcpverbs/bench/internal/probe"
)

func lossRows() []row {
	compare := func(name, work string, must, aim float64, test string, size int, flags ...string) row {
		ours := probe.Perftest{Test: test, Size: size, Flags: flags, Path: lab.Dropping}.Probe()
		// Each loss costs bare TCP 200 ms. This many round trips have twenty, where the p99 needs ten.
		bare := probe.TCP(lab.Dropping, "spin", size)
		bare.Count, bare.Span = 1000, 0
		return row{name, work + ", p99", "bare spinning TCP", speedUp, figure{ours, probe.P99}, figure{bare, probe.P99}, must, aim}
	}
	return []row{
		compare("send", "`ib_send_lat`, 64 B", 200, 1000, "ib_send_lat", 64),
		compare("write", "`ib_write_lat`, 64 B", 200, 1000, "ib_write_lat", 64),
		compare("read", "`ib_read_lat`, 64 B", 40, 200, "ib_read_lat", 64),
		compare("events", "`ib_send_lat -e`, 64 B", 40, 200, "ib_send_lat", 64, "-e"),
		compare("64k", "`ib_send_lat`, 64 KiB", 40, 200, "ib_send_lat", 64*kib),
	}
}
