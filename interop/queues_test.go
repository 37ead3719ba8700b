package interop

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestSharedQueues(t *testing.T) {
	program := compile(t, "queues.c")
	for _, name := range []string{"order_and_depth", "states", "short_polls", "extended", "slots", "destroyed", "forked", "threads", "racing_posts", "growth", "batches", "resized_srq", "refusals", "withdrawals"} {
		onLoopback(t, name, func(t *testing.T, h *testenv.Host) {
			h.Start(h.Verbs(nil, program, name)).Finish()
		})
	}
}

func TestDatagramsHaveAHeaderAndTheFirstDropIsLogged(t *testing.T) {
	h := testenv.Loopback(t)
	out := h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, compile(t, "queues.c"), "datagram")).Finish()
	assert.Regexp(t, `^tcpverbs: UD QP \w+: dropped a message: its 1 bytes and the GRH's 40 do not fit the 40 .*\n$`, out)
}
