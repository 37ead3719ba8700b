package interop

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestSignalsAndThreads(t *testing.T) {
	for source, cases := range map[string]string{
		"signals.c": "stacks registers actions old_actions masks wait_masks in_order verbs_in_handlers posts_in_handlers jumps children",
		"faults.c":  "repaired_faults fatal_faults blocked_faults",
		"threads.c": "pending cancellation identities coroutines last_thread destructors",
	} {
		program := compile(t, source, "-Wno-deprecated-declarations")
		for name := range strings.FieldsSeq(cases) {
			t.Run(name, func(t *testing.T) {
				h := testenv.Loopback(t)
				assert.Empty(t, h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, program, name)).Finish())
			})
		}
	}
}

func TestFloatingPointStateIsTheProgramsOwn(t *testing.T) {
	program := compile(t, "floats.c", "-lm")
	onLoopback(t, "floats", func(t *testing.T, h *testenv.Host) {
		// A chance has the data path itself compute with floats.
		h.Start(h.Verbs([]string{"TCPVERBS_FAULTS=drop:0.000000001%"}, program)).Finish()
	})
}
