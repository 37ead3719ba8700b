package main

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/tcpverbs/tcpverbs/cmd/internal/cli"
	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/secure"
)

func newKeygen() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen FILE",
		Short: "Make a key that authenticates and encrypts traffic",
		Long: `Keygen writes a new random key to FILE, which only its owner can read. It never
replaces a file. Copy the key to every host of a job, and name it there with
--key-file or TCPVERBS_KEY_FILE.`,
		Example: `  tcpverbs keygen job.key
  tcpverbs run --key-file job.key -- ib_send_lat`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || args[0] == "" || args[0] == "-" {
				return errors.New("name one file to write, as in: tcpverbs keygen job.key")
			}
			return nil
		},
		RunE: cli.Work(func(cmd *cobra.Command, args []string) error {
			path, err := filepath.Abs(args[0])
			if err != nil {
				return err
			}
			key, err := secure.Generate()
			if err != nil {
				return err
			}
			if err := key.Write(args[0]); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Wrote key %s. Copy the file to every host, and there:\n    export TCPVERBS_KEY_FILE=%s\n",
				key.Fingerprint(), diag.Escape(launch.QuoteShell(path)))
			return nil
		}),
	}
}
