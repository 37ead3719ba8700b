package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
)

// TCP is programs/tcp.c in the mode "spin", "block" or "stream".
func TCP(path lab.Path, mode string, size int) Probe {
	return paired("TCP "+mode, path, mode == "stream", size, func(l *lab.Lab, s lab.Side, count string) []string {
		return append([]string{l.Built("tcp"), mode, strconv.Itoa(size), count, s.Port}, s.Peer...)
	}, parseNamed)
}

// Frames is programs/frames.c across the veth pair, with the test "stream" or "ping-pong".
func Frames(way, test string) Probe {
	return paired("frames "+way+" "+test, lab.Veth, test == "stream", 60, func(l *lab.Lab, s lab.Side, count string) []string {
		return append(overVerbs(l, nil, l.Built("frames"), way, test, count, s.Port), s.Peer...)
	}, parseNamed)
}

// TLS is a plain crypto/tls stream.
func TLS(size int) Probe {
	return paired("crypto/tls", lab.Loopback, true, size, func(l *lab.Lab, s lab.Side, count string) []string {
		return append([]string{l.Built("tlsstream"), strconv.Itoa(size), count, s.Port}, s.Peer...)
	}, parseNamed)
}

// GoAPI is a test of tcpverbs-perf.
func GoAPI(test string, size int) Probe {
	return paired("tcpverbs-perf "+test, lab.Loopback, isStream(test), size, func(l *lab.Lab, s lab.Side, count string) []string {
		if s.Peer == nil {
			return append([]string{l.Command("tcpverbs-perf"), "serve", "--once", "-p", s.Port}, l.OnTCP()...)
		}
		return []string{l.Command("tcpverbs-perf"), test, "--json", "-s", strconv.Itoa(size), "-n", count, "-p", s.Port, s.Peer[0]}
	}, parseGoAPI)
}

// Blocking is bench/blocking, on the link "tcp" or "shm".
func Blocking(way, test, link string, size int) Probe {
	return paired(fmt.Sprint("Go ", test, " by ", way, " on ", link), lab.Loopback, test == "write", size, func(l *lab.Lab, s lab.Side, count string) []string {
		return append([]string{l.Built("blocking"), way, test, link, strconv.Itoa(size), count, s.Port}, s.Peer...)
	}, parseNamed)
}

// Scale is programs/scale.c with that many idle QPs.
func Scale(qps int, settings ...string) Probe {
	return fixed(fmt.Sprint(qps, " idle QPs", settings), "scale", func(ctx context.Context, l *lab.Lab) (string, error) {
		return l.Pair(ctx, lab.Loopback, func(s lab.Side) []string {
			return append(overVerbs(l, settings, l.Built("scale"), strconv.Itoa(qps), s.Port), s.Peer...)
		})
	})
}

// First is programs/first.c with that many QPs.
func First(qps int) Probe {
	return fixed(fmt.Sprint("first messages on ", qps, " QPs"), "first", func(ctx context.Context, l *lab.Lab) (string, error) {
		return l.Pair(ctx, lab.Loopback, func(s lab.Side) []string {
			return append(overVerbs(l, nil, l.Built("first"), strconv.Itoa(qps), s.Port), s.Peer...)
		})
	})
}

// Habits is programs/habits.c.
func Habits(settings ...string) Probe {
	return fixed(fmt.Sprint("habits", settings), "habits", func(ctx context.Context, l *lab.Lab) (string, error) {
		return l.Pair(ctx, lab.Loopback, func(s lab.Side) []string {
			return append(overVerbs(l, settings, l.Built("habits"), s.Port), s.Peer...)
		})
	})
}

// Threads is programs/threads.c with one thread or two.
func Threads(n int) Probe {
	return fixed(fmt.Sprint(n, " threads"), "threads", func(ctx context.Context, l *lab.Lab) (string, error) {
		cpus := []string{strconv.Itoa(l.ClientCPU), strconv.Itoa(l.ServerCPU)}
		return l.Alone(ctx, append(overVerbs(l, nil, l.Built("threads")), cpus[:n]...))
	})
}

// Flows runs QPs, a plain TCP flow or both at once. Over one window of time it gives the figures
// "qp", the mean bandwidth of a QP, and "tcp".
func Flows(path lab.Path, cc string, qps int, withTCP bool) Probe {
	name := fmt.Sprintf("flows (QPs %d, TCP %t), %s, %s", qps, withTCP, cc, path.Name)
	return Probe{Name: name, Work: path.Name + cc, Run: func(ctx context.Context, l *lab.Lab, _ int) (Figures, error) {
		if err := l.Prepare(ctx, path); err != nil {
			return nil, err
		}
		from, until, err := window()
		if err != nil {
			return nil, err
		}
		commands := map[string][]string{}
		if qps > 0 {
			commands["qp"] = overVerbs(l, []string{"--cc", cc}, l.Built("flows"), strconv.Itoa(qps), from, until)
		}
		if withTCP {
			commands["tcp"] = []string{l.Built("tcp"), "window", cc, from, until}
		}
		return together(ctx, l, path, commands)
	}}
}

// window gives two readings of the monotonic clock, leaving time to start and to leave slow start.
func window() (from, until string, err error) {
	const lead, length = 500 * time.Millisecond, 600 * time.Millisecond
	var now unix.Timespec
	err = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	start := now.Nano() + int64(lead)
	return strconv.FormatInt(start, 10), strconv.FormatInt(start+int64(length), 10), err
}

// together runs pairs of programs at once, and gives each one's bandwidth under its name.
func together(ctx context.Context, l *lab.Lab, path lab.Path, commands map[string][]string) (Figures, error) {
	meetings := map[string]*lab.Meeting{}
	for name, args := range commands {
		m, err := l.Serve(ctx, path, func(s lab.Side) []string { return slices.Concat(args, []string{s.Port}, s.Peer) })
		if err != nil {
			return nil, err
		}
		meetings[name] = m
	}
	var (
		running  sync.WaitGroup
		mu       sync.Mutex
		all      = Figures{}
		failures error
	)
	for name, m := range meetings {
		running.Go(func() {
			out, runErr := m.Run(ctx)
			figures, parseErr := parseNamed(out)
			mu.Lock()
			defer mu.Unlock()
			all[name] = figures[Bandwidth]
			failures = errors.Join(failures, cmp.Or(runErr, parseErr))
		})
	}
	running.Wait()
	return all, failures
}
