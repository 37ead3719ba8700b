// Package manual makes the commands' manual pages from their own help.
package manual

import (
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/version"
)

// Command returns the hidden command "man DIR", which "make install" uses to
// write a page for each command of the program.
func Command() *cobra.Command {
	return &cobra.Command{
		Use:    "man DIR",
		Short:  "Write the manual pages",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := os.MkdirAll(args[0], 0o755); err != nil {
				return err
			}
			root := cmd.Root()
			prepare(root)
			root.Long += "\n\n# ENVIRONMENT\n" + environment()
			header := &doc.GenManHeader{Section: "1", Source: "tcpverbs " + version.Release, Manual: "tcpverbs manual"}
			return doc.GenManTree(root, header, args[0])
		},
	}
}

// prepare keeps help text as it is written, which cobra would read as Markdown.
func prepare(cmd *cobra.Command) {
	cmd.DisableAutoGenTag = true
	if cmd.Name() != "completion" { // cobra's own help is Markdown already
		cmd.Long = strings.NewReplacer(`\`, `\\`, "*", `\*`, "_", `\_`, "<", `\<`).Replace(cmd.Long)
		for _, sub := range cmd.Commands() {
			prepare(sub)
		}
	}
}

func environment() string {
	var b strings.Builder
	for _, d := range settings.Definitions() {
		b.WriteString("**" + d.Variable() + "**\n: " + d.Usage + "\n\n")
	}
	return b.String()
}
