package interop

import (
	"testing"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestSharedQueues(t *testing.T) {
	program := compile(t, "queues.c")
	for _, name := range []string{"order_and_depth", "states", "short_polls", "extended", "slots", "destroyed", "forked", "threads", "racing_posts", "growth", "batches", "resized_srq", "refusals", "withdrawals", "datagram"} {
		t.Run(name, func(t *testing.T) {
			h := testenv.Loopback(t)
			h.Start(h.Verbs(nil, program, name)).Finish()
		})
	}
}
