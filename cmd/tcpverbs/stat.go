package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/render"
	"github.com/tcpverbs/tcpverbs/internal/stat/collect"
)

const minInterval = 100 * time.Millisecond

type statCommand struct {
	pid                     int // 0 for every process
	watch, json, prometheus bool
	interval                time.Duration
	listen                  string
}

func newStat() *cobra.Command {
	var s statCommand
	cmd := &cobra.Command{
		Use:   "stat [flags] [PID]",
		Short: "List the queue pairs of running programs",
		Long: `Stat lists the queue pairs (QPs) of every process that uses tcpverbs, or of one.
Only a process's own user, or root, can read it.

A LINK of tcp*4 has four lanes; the last three columns are of the first.
SQ and RQ are the requests queued, and the queue's size. SENT and RCVD count
messages. RNR counts waits for the peer to post a receive, and RECONN broken
connections that were resumed. RTT, CWND and RETRANS are TCP's round-trip time,
congestion window and retransmissions.`,
		Example: `  tcpverbs stat --watch
  tcpverbs stat --json 4242
  tcpverbs stat --prometheus --listen 127.0.0.1:9477`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		PreRunE:           s.check,
		RunE:              cli.Work(s.run),
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.BoolVarP(&s.watch, "watch", "w", false, "repeat until interrupted, and show rates")
	f.DurationVarP(&s.interval, "interval", "n", time.Second, "`TIME` between repeats; implies --watch")
	f.BoolVar(&s.json, "json", false, "print JSON; with --watch, one object a line")
	f.BoolVar(&s.prometheus, "prometheus", false, "print Prometheus' text format")
	f.StringVar(&s.listen, "listen", "", "serve that format over HTTP at `[HOST:]PORT`; a bare port is on loopback")
	return cmd
}

func (s *statCommand) check(cmd *cobra.Command, args []string) error {
	if len(args) == 1 {
		pid, err := strconv.Atoi(strings.TrimSpace(args[0]))
		if err != nil || pid <= 0 {
			return fmt.Errorf("%q is not a process id", args[0])
		}
		s.pid = pid
	}
	s.watch = s.watch || cmd.Flags().Changed("interval")
	s.prometheus = s.prometheus || cmd.Flags().Changed("listen")
	switch {
	case s.interval < minInterval:
		return fmt.Errorf("--interval %v: want at least %v", s.interval, minInterval)
	case s.prometheus && (s.json || s.watch):
		return errors.New("--prometheus and --listen do not go with --json or --watch")
	case s.listen == "" && cmd.Flags().Changed("listen"):
		return errors.New("--listen: want [HOST:]PORT")
	}
	return nil
}

func (s *statCommand) collect() (collect.Report, error) {
	if s.pid != 0 {
		return collect.One(s.pid)
	}
	return collect.All()
}

func (s *statCommand) run(cmd *cobra.Command, _ []string) error {
	if s.listen != "" {
		return serveMetrics(cmd.ErrOrStderr(), s.listen, s.collect)
	}
	var earlier *collect.Report
	for {
		r, err := s.collect()
		if err != nil {
			return err
		}
		if err := s.print(cmd.OutOrStdout(), r, earlier); err != nil || !s.watch {
			return err
		}
		earlier = &r
		time.Sleep(s.interval)
	}
}

func (s *statCommand) print(w io.Writer, r collect.Report, earlier *collect.Report) error {
	var text string
	switch {
	case s.json:
		encoder := json.NewEncoder(w)
		if !s.watch {
			encoder.SetIndent("", "  ")
		}
		return encoder.Encode(r)
	case s.prometheus:
		text = render.Prometheus(r)
	case s.watch:
		text = frame(r.Time.Format(time.TimeOnly) + "\n" + render.Table(r, earlier))
	default:
		text = render.Table(r, nil)
	}
	_, err := io.WriteString(w, text)
	return err
}

// frame prepares one round of --watch. On a terminal it takes the place of the
// last, and is cut to fit; elsewhere it follows the last.
func frame(text string) string {
	width, height, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || width < 2 || height < 3 || os.Getenv("TERM") == "dumb" {
		return text + "\n"
	}
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	if len(lines) >= height {
		lines = append(lines[:height-2], fmt.Sprintf("(%d more lines)", len(lines)-(height-2)))
	}
	const home, clearLine, clearBelow = "\x1b[H", "\x1b[2K", "\x1b[J"
	out := home
	for _, line := range lines {
		if runes := []rune(line); len(runes) > width {
			line = string(runes[:width-1]) + ">"
		}
		out += clearLine + line + "\n"
	}
	return out + clearBelow
}
