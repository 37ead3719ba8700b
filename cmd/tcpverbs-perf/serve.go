package main

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/internal/cli/flags"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/internal/perf"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/provider"
)

const serving = "Serving at "

func newServe() *cobra.Command {
	var port uint16
	var once, interfere bool
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Be the other end of tests that are run elsewhere",
		Long: `Serve waits at the device's address for tests, and runs one at a time. With a
key, it takes only clients that have the same. With none, it takes only those on
its own links or at private addresses, unless --allow lists others.`,
		Args: cobra.NoArgs,
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().Uint16VarP(&port, "port", "p", defaultPort, "the TCP port to wait at; 0 picks one")
	cmd.Flags().BoolVar(&once, "once", false, "exit after the first client")
	cmd.Flags().BoolVar(&interfere, "interfere", false, "run a memory-bandwidth hog on this host meanwhile")
	settings := flags.Bind(cmd, cmd.Flags())
	cmd.RunE = cli.Work(func(cmd *cobra.Command, _ []string) error {
		side, err := openSide(settings)
		if err != nil {
			return err
		}
		defer side.Device.Close()
		listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(side.Device.Addr(), port)))
		if err != nil {
			return err
		}
		defer listener.Close()
		if interfere {
			hog, err := startChild("hog")
			if err != nil {
				return err
			}
			defer hog.stop()
		}
		fmt.Fprintln(cmd.OutOrStdout(), serving+listener.Addr().String())
		for {
			conn, err := listener.AcceptTCP()
			if err != nil {
				return err
			}
			if !side.Admit(conn) {
				continue
			}
			err = side.Serve(cmd.Context(), conn)
			if once {
				return err
			} else if err != nil {
				cmd.PrintErrln(diag.Escape(fmt.Sprintf("tcpverbs-perf: %v: %v", conn.RemoteAddr(), err)))
			}
		}
	})
	return cmd
}

func openSide(settings *flags.Flags) (side perf.Side, err error) {
	if _, err = settings.ApplyForChildren(); err == nil {
		side.Device, err = provider.Open()
	}
	return side, err
}
