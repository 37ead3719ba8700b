// Command tcpverbs runs RDMA verbs programs over TCP, and inspects them.
package main

import (
	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
)

func main() { cli.Main(newRoot()) }

func newRoot() *cobra.Command {
	return cli.Root(&cobra.Command{
		Use:   "tcpverbs",
		Short: "RDMA verbs over the kernel's TCP",
		Long: `tcpverbs gives unmodified libibverbs and librdmacm programs an RDMA device that
runs over ordinary TCP. It needs no RDMA card, kernel module, daemon or root.`,
		Example: `  tcpverbs run -- ibv_devinfo
  tcpverbs check -- make test
  tcpverbs doctor`,
	}, newRun(), newCheck(), newEnv(), newKeygen(), newStat(), newTrace(), newInject(), newDoctor())
}
