package main

import (
	"fmt"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
	"github.com/tcpverbs/tcpverbs/bench/internal/probe"
	"github.com/tcpverbs/tcpverbs/tcpbind/option"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// A figure is one of a probe's measurements.
type figure struct {
	probe probe.Probe
	key   string
}

// A row compares our figure with another from the same round. With no other, it stands alone.
type row struct {
	name, work, against string
	unit                unit
	ours, other         figure
	// must and aim bound the ratio, or the figure where it stands alone. 0 means none.
	must, aim float64
}

// A table's name starts the names of its rows, and marks its place in docs/performance.md.
type table struct {
	name string
	rows []row
}

func tables() []table {
	all := []table{
		{"latency", latencyRows()},
		{"loss", lossRows()},
		{"stream", streamRows()},
		{"lanes", laneRows()},
		{"scale", scaleRows()},
		{"habits", habitRows()},
		{"crowded", crowdedRows()},
		{"shm", sharedRows()},
		{"epoll", epollRows()},
		{"veth", vethRows()},
		{"raw", rawRows()},
		{"roce", roceRows()},
		{"aids", aidRows()},
		{"go", goRows()},
		{"blocking", blockingRows()},
		{"mpi", mpiRows()},
		{"key", keyRows()},
		{"congestion", congestionRows()},
	}
	if option.Check() == nil { // it needs real root
		all = append(all, table{"option", optionRows()})
	}
	return all
}

func p50(p probe.Probe) figure       { return figure{p, probe.P50} }
func rate(p probe.Probe) figure      { return figure{p, probe.Rate} }
func bandwidth(p probe.Probe) figure { return figure{p, probe.Bandwidth} }

func perftest(test string, size int, flags ...string) probe.Probe {
	return probe.Perftest{Test: test, Size: size, Flags: flags}.Probe()
}

func ucx(test string, size int) probe.Probe { return probe.UCX(lab.Loopback, test, size) }
func tcp(mode string, size int) probe.Probe { return probe.TCP(lab.Loopback, mode, size) }

func laneRows() []row {
	compare := func(name, work string, path lab.Path, must, aim float64) row {
		over := func(lanes int) figure {
			p := probe.Perftest{Test: "ib_write_bw", Size: mib, Path: path, Settings: []string{"--lanes", fmt.Sprint(lanes)}}.Probe()
			if path == lab.Capped { // a flow's first 50 MB pass at once, so each gets as much to carry
				p.Count, p.Span = 150*lanes, 0
			}
			return bandwidth(p)
		}
		return row{name, "`ib_write_bw`, 1 MiB, 4 lanes, " + work, "one lane", throughput, over(4), over(1), must, aim}
	}
	return []row{compare("capped", "each flow capped", lab.Capped, 3, 3.8), compare("free", "no cap", lab.Loopback, 0.9, 1)}
}

func latencyRows() []row {
	send, spin, fadd := perftest("ib_send_lat", 64), tcp("spin", 64), p50(ucx("ucp_fadd", 8))
	return []row{
		{"instructions", "User instructions for a 64 B send and its receive", "", count, figure{probe.Instructions(), "instructions"}, figure{}, 2200, 1500},
		{"send-tcp", "`ib_send_lat`, 64 B", "bare spinning TCP", delay, p50(send), p50(spin), 1.12, 1.05},
		{"send-ucx", "`ib_send_lat`, 64 B", "UCX `tag_lat`", delay, p50(send), p50(ucx("tag_lat", 64)), 0.9, 0.75},
		{"send-libfabric", "`ib_send_lat`, 64 B, mean", "`fi_pingpong -p tcp`", delay, figure{send, probe.Mean}, figure{probe.Libfabric(64), probe.Mean}, 1, 0.8},
		{"send-p99", "`ib_send_lat`, 64 B, p99", "bare spinning TCP", delay, figure{send, probe.P99}, figure{spin, probe.P99}, 1.3, 1.15},
		{"ud", "`ib_send_lat -c UD`, 64 B", "the same on RC", delay, p50(perftest("ib_send_lat", 64, "-c", "UD")), p50(send), 1.2, 0},
		{"write", "`ib_write_lat`, 64 B", "UCX `ucp_put_lat`", delay, p50(perftest("ib_write_lat", 64)), p50(ucx("ucp_put_lat", 64)), 0.45, 0.3},
		{"atomic", "`ib_atomic_lat`", "UCX `ucp_fadd`", delay, p50(perftest("ib_atomic_lat", 8)), fadd, 0.9, 0.75},
		{"read", "`ib_read_lat`, 64 B", "UCX `ucp_fadd`", delay, p50(perftest("ib_read_lat", 64)), fadd, 0.9, 0.75},
		{"events", "`ib_send_lat -e`, 64 B", "blocking TCP", delay, p50(perftest("ib_send_lat", 64, "-e")), p50(tcp("block", 64)), 1, 0.5},
	}
}

func streamRows() []row {
	rows := []row{
		{"send-64", "`ib_send_bw`, 64 B", "UCX `tag_bw`", messages, rate(perftest("ib_send_bw", 64)), rate(ucx("tag_bw", 64)), 35, 60},
		{"write-64", "`ib_write_bw`, 64 B", "UCX `tag_bw`", messages, rate(perftest("ib_write_bw", 64)), rate(ucx("tag_bw", 64)), 35, 60},
		{"read-64", "`ib_read_bw`, 64 B", "UCX `tag_bw`", messages, rate(perftest("ib_read_bw", 64)), rate(ucx("tag_bw", 64)), 8, 15},
		{"ud-1k", "`ib_send_bw -c UD`, 1 KiB", "UCX `tag_bw`", messages, rate(perftest("ib_send_bw", kib, "-c", "UD")), rate(ucx("tag_bw", kib)), 4, 10},
		{"send-4k", "`ib_send_bw`, 4 KiB", "UCX `tag_bw`", throughput, bandwidth(perftest("ib_send_bw", 4*kib)), bandwidth(ucx("tag_bw", 4*kib)), 7, 10},
	}
	for _, s := range []struct {
		name, label string
		size        int
		must, aim   float64
	}{{"64k", "64 KiB", 64 * kib, 1, 1.25}, {"1m", "1 MiB", mib, 0.95, 1.1}} {
		for _, verb := range []string{"write", "read", "send"} {
			test := "ib_" + verb + "_bw"
			rows = append(rows, row{
				verb + "-" + s.name, "`" + test + "`, " + s.label, "bare TCP", throughput,
				bandwidth(perftest(test, s.size)), bandwidth(tcp("stream", s.size)), s.must, s.aim,
			})
		}
	}
	return rows
}

func scaleRows() []row {
	busy := probe.Perftest{Test: "ib_write_bw", Size: 64 * kib, QPs: 1024}.Probe()
	few, many := probe.Scale(800), probe.Scale(8000)
	return []row{
		{"busy", "`ib_write_bw -q 1024`, 64 KiB", "one QP", throughput, bandwidth(busy), bandwidth(perftest("ib_write_bw", 64*kib)), 0.8, 0.9},
		{"idle-latency", "Latency among 8,000 idle QPs", "a lone QP", delay, p50(many), figure{many, "lone_p50"}, 1.2, 1},
		{"connect", "Connecting, for each of 8,000 QPs", "each of 800", delay, figure{many, "connect"}, figure{few, "connect"}, 0, 0},
		{"first", "First message on each of 10,000 QPs, both ways", "1,000 QPs", longDelay, figure{probe.First(10_000), "all"}, figure{probe.First(1000), "all"}, 15, 10},
		{"memory", "Memory of an idle QP of depth 16", "", memory, figure{many, "memory"}, figure{}, 16 * kib, 0},
		{"idle-cpu", "CPU of an idle process with 800 QPs", "", share, figure{few, "idle_cpu"}, figure{}, 0.1, 0},
		{"threads", "Two threads on two CQs, 4 KiB", "one thread", messages, rate(probe.Threads(2)), rate(probe.Threads(1)), 0, 0},
	}
}

func habitRows() []row {
	const promised = 5000 // microseconds that work may wait for the background thread
	var rows []row
	for _, h := range []struct{ name, work string }{
		{"sleep", "Post, then sleep: until the last message arrives"},
		{"compute", "Receive, then compute: until the peer's send completes"},
		{"spin", "Poll, then spin on memory: until a write is seen"},
	} {
		rows = append(rows,
			row{h.name, h.work, "", delay, figure{probe.Habits(), h.name + "_p50"}, figure{}, promised, 0},
			row{h.name + "-worst", "the same, worst of 11", "", delay, figure{probe.Habits(), h.name + "_max"}, figure{}, 0, 0})
	}
	return append(rows,
		row{"crowd", "Four spinning pollers on each core: one way", "", delay, figure{probe.Habits(), "crowd_p50"}, figure{}, 0, 0},
		row{"crowd-p99", "the same, p99", "", delay, figure{probe.Habits(), "crowd_p99"}, figure{}, 0, 0})
}

func crowdedRows() []row {
	const busy = 4
	ours := figure{probe.CrowdedRping(busy), probe.Mean}
	return []row{
		{"threads", "`rping`, mean round", "blocking TCP, with `rping`'s two threads", delay, ours, figure{probe.CrowdedTCP(busy), probe.Mean}, 0, 0},
	}
}

func sharedRows() []row {
	ours := func(test string, size int) probe.Probe {
		return probe.Perftest{Test: test, Size: size, Settings: probe.Shared}.Probe()
	}
	const small, crowd = "pingpong_small_p50", "crowd_p50"
	ucx, idle := probe.UCXShared, probe.Scale(1000, probe.Shared...)
	return []row{
		{"send-lat", "`ib_send_lat`, 64 B", "UCX `tag_lat`", delay, p50(ours("ib_send_lat", 64)), p50(ucx("tag_lat", 64)), 1.7, 1.2},
		{"write-lat", "`ib_write_lat`, 64 B", "UCX `ucp_put_lat`", delay, p50(ours("ib_write_lat", 64)), p50(ucx("ucp_put_lat", 64)), 4, 2},
		{"send-64", "`ib_send_bw`, 64 B", "UCX `tag_bw`", messages, rate(ours("ib_send_bw", 64)), rate(ucx("tag_bw", 64)), 1, 1.5},
		{"write-1m", "`ib_write_bw`, 1 MiB", "UCX `tag_bw`", throughput, bandwidth(ours("ib_write_bw", mib)), bandwidth(ucx("tag_bw", mib)), 1.5, 2.5},
		{"mpi", "Open MPI ping-pong, 8 B", "tcpverbs on TCP", delay, figure{probe.MPIOverVerbs(probe.Shared...), small}, figure{probe.MPIOverVerbs(), small}, 0.25, 0.1},
		{"crowd", "Four spinning pollers on each core: one way", "tcpverbs on TCP", delay, figure{probe.Habits(probe.Shared...), crowd}, figure{probe.Habits(), crowd}, 1, 0},
		{"idle-latency", "Latency among 1,000 idle QPs", "a lone QP", delay, p50(idle), figure{idle, "lone_p50"}, 0, 0},
		{"memory", "Memory of an idle QP of depth 16", "", memory, figure{idle, "memory"}, figure{}, 64 * kib, 0},
		{"idle-cpu", "CPU of an idle process with 1,000 QPs", "", share, figure{idle, "idle_cpu"}, figure{}, 0.1, 0},
	}
}

func epollRows() []row {
	compare := func(name, work string, u unit, of func(probe.Probe) figure, test probe.Perftest, aim float64) row {
		epoll := test
		epoll.Settings = []string{"--io", "epoll"}
		return row{name, work + ", io_uring", "epoll", u, of(test.Probe()), of(epoll.Probe()), 1, aim}
	}
	const win = 1.1
	return []row{
		compare("send-lat", "`ib_send_lat`, 64 B", delay, p50, probe.Perftest{Test: "ib_send_lat", Size: 64}, 0),
		compare("send-64", "`ib_send_bw`, 64 B", messages, rate, probe.Perftest{Test: "ib_send_bw", Size: 64}, 0),
		compare("send-1m", "`ib_send_bw`, 1 MiB", throughput, bandwidth, probe.Perftest{Test: "ib_send_bw", Size: mib}, 0),
		// With one request in flight on each socket, only the system calls can be batched.
		compare("sockets", "`ib_write_bw -q 64 -t 1`, 64 B", messages, rate, probe.Perftest{Test: "ib_write_bw", Size: 64, QPs: 64, Flags: []string{"-t", "1"}}, win),
	}
}

func vethRows() []row {
	across := func(test string, size int, settings ...string) probe.Probe {
		return probe.Perftest{Test: test, Size: size, Path: lab.Veth, Settings: settings}.Probe()
	}
	send, large := p50(across("ib_send_lat", 64)), bandwidth(across("ib_send_bw", mib))
	return []row{
		{"lat-tcp", "`ib_send_lat`, 64 B", "bare spinning TCP", delay, send, p50(probe.TCP(lab.Veth, "spin", 64)), 0, 0},
		{"lat-ucx", "`ib_send_lat`, 64 B", "UCX `tag_lat`", delay, send, p50(probe.UCX(lab.Veth, "tag_lat", 64)), 0, 0},
		{"lat-epoll", "`ib_send_lat`, 64 B", "the same on epoll", delay, send, p50(across("ib_send_lat", 64, "--io", "epoll")), 0, 0},
		{"send-64", "`ib_send_bw`, 64 B", "UCX `tag_bw`", messages, rate(across("ib_send_bw", 64)), rate(probe.UCX(lab.Veth, "tag_bw", 64)), 0, 0},
		{"1m-tcp", "`ib_send_bw`, 1 MiB", "bare TCP", throughput, large, bandwidth(probe.TCP(lab.Veth, "stream", mib)), 0, 0},
		{"1m-ucx", "`ib_send_bw`, 1 MiB", "UCX `tag_bw`", throughput, large, bandwidth(probe.UCX(lab.Veth, "tag_bw", mib)), 0, 0},
		{"1m-epoll", "`ib_send_bw`, 1 MiB", "the same on epoll", throughput, large, bandwidth(across("ib_send_bw", mib, "--io", "epoll")), 0, 0},
	}
}

func rawRows() []row {
	const work = "64 B frames on a raw packet QP"
	stream := func(way string) figure { return rate(probe.Frames(way, "stream")) }
	return []row{
		{"mmsg", work, "a packet socket: ring and `sendmmsg`", messages, stream("verbs"), stream("mmsg"), 0.9, 0},
		{"ring", work, "a packet socket: two rings", messages, stream("verbs"), stream("ring"), 0.9, 0},
		{"udp", work, "UDP `send` and `recv`", messages, stream("verbs"), stream("udp"), 1.5, 0},
		{"latency", "the same, one way", "spinning UDP", delay, p50(probe.Frames("verbs", "ping-pong")), p50(probe.Frames("udp", "ping-pong")), 1, 0},
	}
}

// aidRows has the costs of settings that are off by default.
func aidRows() []row {
	with := func(test string, settings ...string) figure {
		return rate(probe.Perftest{Test: test, Size: 64, Settings: settings}.Probe())
	}
	return []row{
		{"trace", "`ib_send_bw`, 64 B, with `--trace`", "without", messages, with("ib_send_bw", "--trace", "/run/trace"), with("ib_send_bw"), 0.8, 0},
		{"strict", "`ib_write_bw`, 64 B, with `--strict`", "without", messages, with("ib_write_bw", "--strict"), with("ib_write_bw"), 0, 0},
		{"check", "`ib_write_bw`, 64 B, with `--check`", "without", messages, with("ib_write_bw", "--check"), with("ib_write_bw"), 0, 0},
	}
}

func optionRows() []row {
	compare := func(name, work string, u unit, of func(probe.Probe) figure, test string, size int, must float64) row {
		plain := probe.Perftest{Test: test, Size: size, Path: lab.Veth}
		with := plain
		with.Settings = []string{"--tcp-option"}
		return row{name, work + ", with the option", "without", u, of(with.Probe().InOwnCgroup()), of(plain.Probe()), must, 0}
	}
	return []row{
		compare("lat", "`ib_send_lat`, 64 B", delay, p50, "ib_send_lat", 64, 0),
		compare("64", "`ib_send_bw`, 64 B", messages, rate, "ib_send_bw", 64, 0),
		compare("1m", "`ib_send_bw`, 1 MiB", throughput, bandwidth, "ib_send_bw", mib, 0.9),
	}
}

func goRows() []row {
	compare := func(name, test, label string, size int, u unit, of func(probe.Probe) figure) row {
		return row{name, "`tcpverbs-perf " + test + "`, " + label, "`ib_" + test + "`", u, of(probe.GoAPI(test, size)), of(perftest("ib_"+test, size)), 1, 0}
	}
	// tcpverbs-perf posts up to this many requests in a call, so perftest does too.
	const chain = 64
	chained := func(name, test string) row {
		r := compare(name, test, "64 B", 64, messages, rate)
		r.against = fmt.Sprintf("`ib_%s -l %d`", test, chain)
		r.other = rate(probe.Perftest{Test: "ib_" + test, Size: 64, Chain: chain}.Probe())
		return r
	}
	return []row{
		compare("send-lat", "send_lat", "64 B", 64, delay, p50),
		compare("write-lat", "write_lat", "64 B", 64, delay, p50),
		compare("read-lat", "read_lat", "64 B", 64, delay, p50),
		chained("send-64", "send_bw"),
		chained("write-64", "write_bw"),
		compare("write-1m", "write_bw", "1 MiB", mib, throughput, bandwidth),
	}
}

func blockingRows() []row {
	compare := func(name, work, way, test, link string, size int, u unit, of func(probe.Probe) figure, must float64) row {
		return row{name, work, "posting and polling", u, of(probe.Blocking(way, test, link, size)), of(probe.Blocking("post", test, link, size)), must, 0}
	}
	return []row{
		compare("send-lat", "`Send` and `Recv`, 64 B", "call", "ping", "tcp", 64, delay, p50, 1.1),
		compare("send-lat-shm", "the same, in shared memory", "call", "ping", "shm", 64, delay, p50, 0),
		compare("read-lat", "`Read`, 64 B", "call", "read", "tcp", 64, delay, p50, 1.1),
		compare("write-64", "`Write`, 64 B, 64 goroutines", "call", "write", "tcp", 64, messages, rate, 0),
		compare("write-1m", "`Write`, 1 MiB, 8 goroutines", "call", "write", "tcp", mib, throughput, bandwidth, 0),
		compare("do-1m", "the same by `Do`, with no copy", "do", "write", "tcp", mib, throughput, bandwidth, 0.9),
	}
}

func mpiRows() []row {
	compare := func(name, work, key string, must, aim float64) row {
		return row{name, work, "Open MPI's TCP", delay, figure{probe.MPIOverVerbs(), key}, figure{probe.MPIOverTCP(), key}, must, aim}
	}
	return []row{
		compare("pingpong-8", "Ping-pong, 8 B", "pingpong_small_p50", 1, 0.85),
		compare("pingpong-4m", "Ping-pong, 4 MiB", "pingpong_large_p50", 1.15, 1),
		compare("allreduce-8", "Allreduce, 8 B", "allreduce_small_p50", 1, 0.85),
		compare("allreduce-4m", "Allreduce, 4 MiB", "allreduce_large_p50", 1.15, 1),
	}
}

func keyRows() []row {
	keyed := func(test string, size int) probe.Probe {
		return probe.Perftest{Test: test, Size: size, Keyed: true}.Probe()
	}
	return []row{
		{"lat", "`ib_send_lat`, 64 B, with a key", "no key", delay, p50(keyed("ib_send_lat", 64)), p50(perftest("ib_send_lat", 64)), 1.3, 0},
		{"1m", "`ib_send_bw`, 1 MiB, with a key", "a `crypto/tls` stream", throughput, bandwidth(keyed("ib_send_bw", mib)), bandwidth(probe.TLS(mib)), 0.85, 0},
	}
}

func congestionRows() []row {
	shared := probe.Flows(lab.Shaped, lab.CC, 3, true)
	rows := []row{{"fair", "Each of three QPs at a 500 Mbit/s bottleneck", "the TCP flow beside them", lineRate, figure{shared, "qp"}, figure{shared, "tcp"}, 0, 0}}
	paced := probe.Perftest{Test: "ib_write_bw", Size: 64 * kib, Path: lab.Veth, Settings: []string{"--rate", "2gbit"}}.Probe()
	rows = append(rows, row{"pacing", "`ib_write_bw` with `--rate 2gbit`", "", lineRate, bandwidth(paced), figure{}, 0.9 * 2e9 / 8, 0})
	for _, cc := range []string{"cubic", "bbr"} {
		rows = append(rows, row{
			"loss-" + cc, "Writes under 1% loss, " + cc, "bare TCP, " + cc, lineRate,
			figure{probe.Flows(lab.Lossy, cc, 1, false), "qp"}, figure{probe.Flows(lab.Lossy, cc, 0, true), "tcp"}, 0, 0,
		})
	}
	return rows
}
