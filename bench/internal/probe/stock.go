package probe

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
)

// Perftest is one of the stock ib_* programs, through "tcpverbs run".
type Perftest struct {
	Test string
	Size int
	// Path is lab.Loopback if left out.
	Path lab.Path
	// Flags are perftest's, and Settings are flags of "tcpverbs run".
	Flags, Settings []string
	Keyed           bool
	// QPs, and the Chain of requests that one call posts, are 1 if left out.
	QPs, Chain int
}

// Probe makes the probe.
func (t Perftest) Probe() Probe {
	if t.Path == (lab.Path{}) {
		t.Path = lab.Loopback
	}
	if t.QPs > 1 {
		t.Flags = slices.Concat(t.Flags, []string{"-q", strconv.Itoa(t.QPs)})
	}
	chain := max(t.Chain, 1)
	if length := strconv.Itoa(chain); chain > 1 {
		t.Flags = slices.Concat(t.Flags, []string{"-l", length, "--recv_post_list", length})
	}
	name := strings.Join(slices.Concat([]string{t.Test}, t.Flags, t.Settings), " ")
	if t.Keyed {
		name += " with a key"
	}
	var key []string
	p := paired(name, t.Path, isStream(t.Test), t.Size, func(l *lab.Lab, s lab.Side, count string) []string {
		return overVerbs(l, slices.Concat(t.Settings, key), t.command(s, count)...)
	}, t.parse)

	run := p.Run
	p.Run = func(ctx context.Context, l *lab.Lab, count int) (Figures, error) {
		if t.Keyed {
			file, err := l.KeyFile(ctx)
			if err != nil {
				return nil, err
			}
			key = []string{"--key-file", file}
		}
		const leastIterations = 5 // perftest's own limit, and its count is for each QP
		each := max(count/max(t.QPs, 1), leastIterations)
		return run(ctx, l, (each+chain-1)/chain*chain)
	}
	if t.QPs > 1 {
		p.Span *= time.Duration(max(t.QPs/32, 4)) // Each QP dials at its first post, inside the time that perftest measures.
	}
	return p
}

func (t Perftest) command(s lab.Side, count string) []string {
	args := slices.Concat([]string{t.Test, "-F", "-n", count, "-p", s.Port}, t.Flags)
	if !strings.Contains(t.Test, "atomic") {
		args = append(args, "-s", strconv.Itoa(t.Size))
	}
	if isStream(t.Test) {
		args = append(args, "--noPeak") // The search for a peak is quadratic in the count.
	}
	return append(args, s.Peer...)
}

func (t Perftest) parse(out string) (Figures, error) {
	if isStream(t.Test) {
		return parsePerftestStream(out)
	}
	legs := 2.0
	if strings.Contains(t.Test, "read") || strings.Contains(t.Test, "atomic") {
		legs = 1
	}
	return parsePerftestLatency(out, legs)
}

// Instructions is the count, by ../../steps, of what the client of ib_send_lat runs for a message.
func Instructions() Probe {
	p := fixed("instructions", "instructions", func(ctx context.Context, l *lab.Lab) (string, error) { return Steps(ctx, l) })
	p.Once = true
	return p
}

// Steps gives what that program prints with the given flags.
func Steps(ctx context.Context, l *lab.Lab, flags ...string) (string, error) {
	const endless = "5000000"
	m, err := l.Serve(ctx, lab.Loopback, func(s lab.Side) []string {
		command := overVerbs(l, nil, Perftest{Test: "ib_send_lat", Size: 64}.command(s, endless)...)
		if s.Peer == nil {
			return command
		}
		return slices.Concat([]string{l.Built("steps"), "-peer", strconv.Itoa(s.ServerPID)}, flags, command)
	})
	if err != nil {
		return "", err
	}
	return m.Sample(ctx)
}

// UCX is a test of ucx_perftest on UCX's own TCP transport.
func UCX(path lab.Path, test string, size int) Probe { return ucx("tcp", path, test, size) }

// UCXShared is one on UCX's shared memory.
func UCXShared(test string, size int) Probe { return ucx("sm", lab.Loopback, test, size) }

func ucx(transports string, path lab.Path, test string, size int) Probe {
	return paired("UCX "+transports+" "+test, path, isStream(test), size, func(_ *lab.Lab, s lab.Side, count string) []string {
		// Its usual warm-up is 10,000 iterations, which would take minutes at the largest sizes.
		warmUp := min(1000, 32<<20/size)
		return slices.Concat([]string{"env", "UCX_TLS=" + transports, "UCX_NET_DEVICES=" + s.Host.Iface, "ucx_perftest"}, s.Peer,
			[]string{"-p", s.Port, "-t", test, "-s", strconv.Itoa(size), "-n", count, "-w", strconv.Itoa(warmUp), "-f", "-v"})
	}, func(out string) (Figures, error) { return parseUCX(out, size, strings.HasSuffix(test, "_lat")) })
}

// Libfabric is fi_pingpong on libfabric's TCP provider, with its fastest kind of endpoint.
func Libfabric(size int) Probe {
	return paired("fi_pingpong", lab.Loopback, false, size, func(_ *lab.Lab, s lab.Side, count string) []string {
		portFlag := "-B"
		if s.Peer != nil {
			portFlag = "-P"
		}
		return append([]string{"fi_pingpong", "-p", "tcp", "-e", "msg", "-S", strconv.Itoa(size), "-I", count, portFlag, s.Port}, s.Peer...)
	}, func(out string) (Figures, error) { return parseLibfabric(out, size) })
}

// MPIOverVerbs is programs/mpi.c on Open MPI, through UCX with no transport but ours.
func MPIOverVerbs(settings ...string) Probe {
	return fixed(fmt.Sprint("Open MPI over tcpverbs", settings), "mpi", func(ctx context.Context, l *lab.Lab) (string, error) {
		return mpirun(ctx, l, "--mca pml ucx --mca osc ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any",
			overVerbs(l, settings, "env", "UCX_TLS=rc_verbs,ud_verbs,self", l.Built("mpi")))
	})
}

// MPIOverTCP is the same program on Open MPI's own TCP transport.
func MPIOverTCP() Probe {
	return fixed("Open MPI over its TCP", "mpi", func(ctx context.Context, l *lab.Lab) (string, error) {
		return mpirun(ctx, l, "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo", []string{l.Built("mpi")})
	})
}

// mpirun gives each rank a command of its own, and so a core of its own.
func mpirun(ctx context.Context, l *lab.Lab, flags string, rank []string) (string, error) {
	args := strings.Fields("mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 0 " + flags)
	return l.Alone(ctx, slices.Concat(args,
		[]string{"-n", "1"}, lab.Pin(l.ClientCPU, rank), []string{":", "-n", "1"}, lab.Pin(l.ServerCPU, rank)))
}
