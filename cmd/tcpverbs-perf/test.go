package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/flags"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/internal/perf"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// test is a command line that measures.
type test struct {
	spec     perf.Spec
	length   perf.Length
	size     string
	duration string
	port     uint16
	plot     string
	settings *flags.Flags

	all, json, baseline, interfere bool
	sizes                          []int
}

func newTest(name string) *cobra.Command {
	t := &test{spec: perf.Spec{Test: name}}
	verb, _, _ := strings.Cut(name, "_")
	what, size, count := "latency", "2", 10000
	if t.spec.Streams() {
		what, size, count = "bandwidth", "64K", 5000
	}
	if verb == "atomic" {
		size = "8"
	}
	cmd := &cobra.Command{
		Use:     name + " [HOST]",
		Short:   fmt.Sprintf("Measure the %s of %ss", what, verb),
		Args:    cobra.MaximumNArgs(1),
		PreRunE: func(cmd *cobra.Command, _ []string) error { return t.check(cmd) },
		RunE:    cli.Work(t.run),
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVarP(&t.size, "size", "s", size, "`bytes` in a message; K, M and G count in 1024s")
	f.BoolVarP(&t.all, "all", "a", false, "every size from 2 bytes to 8 MiB")
	f.IntVarP(&t.length.Iterations, "iters", "n", count, "iterations on each QP")
	f.StringVarP(&t.duration, "duration", "D", "", "measure each size for this many `seconds` instead")
	f.IntVarP(&t.spec.QPs, "qp", "q", 1, "queue pairs, in a bandwidth test")
	f.IntVarP(&t.spec.Depth, "tx-depth", "t", 128, "requests in flight on each QP, in a bandwidth test")
	f.BoolVarP(&t.spec.Both, "bidirectional", "b", false, "stream both ways at once, and report the sum")
	f.BoolVarP(&t.spec.Events, "events", "e", false, "wait as CQ.Wait does, rather than always spin")
	f.BoolVar(&t.spec.Verify, "verify", false, "check every byte, which costs speed")
	f.BoolVar(&t.baseline, "baseline", false, "also measure bare TCP")
	f.BoolVar(&t.interfere, "interfere", false, "run a memory-bandwidth hog on this host meanwhile")
	f.BoolVar(&t.json, "json", false, "print JSON in place of the table")
	f.StringVar(&t.plot, "plot", "", "draw the sizes of -a, or one size's latencies, in this SVG `file`")
	f.Uint16VarP(&t.port, "port", "p", defaultPort, "the TCP port at which HOST serves")
	cmd.MarkFlagsMutuallyExclusive("size", "all")
	cmd.MarkFlagsMutuallyExclusive("iters", "duration")
	t.settings = flags.Bind(cmd, f)
	return cmd
}

func parseSize(text string) (int, error) {
	n, ok := settings.ParseSize(text)
	if !ok {
		return 0, fmt.Errorf("--size %.40q is not a number of bytes, such as 4096 or 64K", text)
	}
	return int(n), nil
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.TrimSpace(text) + "s")
	if err != nil || strings.HasSuffix(text, "m") { // where the s would have made milliseconds
		d, err = time.ParseDuration(strings.TrimSpace(text))
	}
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("--duration %.40q is not a time, such as 5 or 500ms", text)
	}
	return d, nil
}

func (t *test) check(cmd *cobra.Command) (err error) {
	if cmd.Flags().Changed("duration") {
		if t.length.Duration, err = parseDuration(t.duration); err != nil {
			return err
		}
	}
	size, err := parseSize(t.size)
	if t.sizes = []int{size}; t.all {
		t.sizes = nil
		for size = 2; size <= 8<<20; size *= 2 {
			t.sizes = append(t.sizes, size)
		}
	}
	switch {
	case err != nil:
		return err
	case t.length.Iterations < 1:
		return errors.New("--iters must be 1 or more")
	case t.plot != "" && !strings.HasSuffix(strings.ToLower(t.plot), ".svg"):
		return fmt.Errorf("--plot %q must name an .svg file", t.plot)
	case t.plot != "" && t.spec.Streams() && !t.all:
		return errors.New("--plot of a bandwidth test needs --all, since one size is one point")
	}
	for _, t.spec.Size = range t.sizes {
		err = cmp.Or(err, t.spec.Check())
	}
	return err
}

func (t *test) run(cmd *cobra.Command, args []string) error {
	if len(args) == 0 && os.Getenv("TCPVERBS_ADDR") == "" {
		_ = os.Setenv("TCPVERBS_ADDR", "127.0.0.1") // a flag still replaces it
	}
	side, err := openSide(t.settings)
	if err != nil {
		return err
	}
	defer side.Device.Close()
	conn, hangUp, err := t.dial(args)
	if err != nil {
		return err
	}
	defer hangUp()
	client, err := side.NewClient(conn)
	if err != nil {
		return err
	}
	if t.interfere {
		hog, err := startChild("hog")
		if err != nil {
			return err
		}
		defer hog.stop()
	}
	out := newReport(cmd, t, side.Device)
	client.Progress = out.progress
	for _, t.spec.Size = range t.sizes {
		for _, t.spec.Baseline = range []bool{false, true} {
			if t.spec.Baseline && !t.baseline {
				continue
			}
			result, err := client.Measure(cmd.Context(), t.spec, t.length)
			out.clearProgress()
			if err != nil {
				return err
			}
			out.add(result)
		}
	}
	return out.finish()
}

// dial reaches the server that args name, or starts one.
func (t *test) dial(args []string) (_ *net.TCPConn, hangUp func(), err error) {
	var own *child
	var address string
	if len(args) > 0 {
		address = net.JoinHostPort(strings.Trim(args[0], "[]"), strconv.Itoa(int(t.port)))
	} else if own, err = startChild("serve", "--once", "--port", "0"); err != nil {
		return nil, nil, err
	} else {
		address = strings.TrimPrefix(own.ready, serving)
	}
	conn, err := net.DialTimeout("tcp", address, 10*time.Second)
	if err != nil {
		return nil, nil, fmt.Errorf("%w; is \"tcpverbs-perf serve\" running there?", err)
	}
	return conn.(*net.TCPConn), func() {
		_ = conn.Close()
		if own != nil {
			defer time.AfterFunc(2*time.Second, func() { _ = own.cmd.Process.Kill() }).Stop()
			_ = own.cmd.Wait()
		}
	}, nil
}
