// Command tcpverbs-perf measures tcpverbs' Go API, in the manner of perftest.
package main

import (
	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/internal/perf"
)

const defaultPort = 18516 // beside perftest's

func main() { cli.Main(newRoot()) }

func newRoot() *cobra.Command {
	var commands []*cobra.Command
	for _, test := range perf.Tests {
		commands = append(commands, newTest(test))
	}
	return cli.Root(&cobra.Command{
		Use:   "tcpverbs-perf",
		Short: "Measure RDMA verbs over TCP",
		Long: `tcpverbs-perf measures latency and bandwidth on tcpverbs' Go API. With no HOST, a
test starts its own second process on loopback. Otherwise run "serve" on HOST first.`,
		Example: `  tcpverbs-perf send_lat --baseline
  tcpverbs-perf write_bw -a --plot bandwidth.svg
  tcpverbs-perf serve                  # on 10.0.0.1
  tcpverbs-perf read_bw -D 5 10.0.0.1  # on another host`,
	}, append(commands, newServe(), newHog())...)
}
