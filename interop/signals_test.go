package interop

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestSignalsAndThreads(t *testing.T) {
	program := compile(t, "signals.c", "-Wno-deprecated-declarations")
	for _, name := range []string{
		"stacks", "registers", "actions", "old_actions", "masks", "wait_masks", "in_order", "verbs_in_handlers", "posts_in_handlers", "jumps",
		"repaired_faults", "fatal_faults", "blocked_faults", "pending", "children", "cancellation", "identities",
		"coroutines", "last_thread",
	} {
		t.Run(name, func(t *testing.T) {
			h := testenv.Loopback(t)
			assert.Empty(t, h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, program, name)).Finish())
		})
	}
}
