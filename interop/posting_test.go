package interop

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The rules of posting stand in Go, in ibv_post_send and in ibv_wr_*. A QP in ERR shows what each has written.
func TestTheWaysOfPostingAgree(t *testing.T) {
	end, random := pair.Open(t, pair.Config{}), rand.New(rand.NewPCG(1, 2))
	pick := func(values ...int) int { return values[random.IntN(len(values))] }
	var requests, want []string
	for range 1500 {
		kind, state := verbs.QPType(pick(2, 3, 4)), verbs.QPState(pick(0, 6, 6, 6, 6))
		op, flags, count, inline, addressed := verbs.Opcode(pick(0, 1, 2, 2, 3, 4, 5, 6, 7, 9)), pick(0, 2, 7, 16, 32, 1<<8), pick(0, 1, 2, 3), 0, pick(0, 1, 1)
		if op == verbs.OpLocalInv { // C passes over its list, and over inline data where there can be none
			count = 0
		} else if op <= verbs.OpSendImm || op == verbs.OpSendInv {
			inline = pick(0, 0, 1, 64, 65)
		}
		wr := verbs.SendWR{Opcode: op, Flags: verbs.SendFlags(flags), SGList: []verbs.SGE{{Length: 8}, {Length: 16}, {Length: 32}}[:count]}
		if inline > 0 {
			wr.Inline, wr.SGList = make([]byte, inline), nil
		}
		if addressed == 1 {
			wr.Dest.GID = end.Device.GID()
		}
		q := must(end.PD.CreateQP(provider.QPInitAttr{Type: kind, Cap: verbs.QPCap{MaxSendWR: 4, MaxSendSGE: 2, MaxInline: 64}}))
		require.NoError(t, q.Modify(verbs.QPAttr{State: state}, verbs.AttrState))
		var wc [1]verbs.WC
		refusal, _ := errors.AsType[syscall.Errno](q.PostSend(wr))
		q.SendCQ().Poll(wc[:])
		require.NoError(t, q.Close())
		requests = append(requests, fmt.Sprintf("%d %d %d %d %d %d %d", kind, state, op, flags, count, inline, addressed))
		want = append(want, fmt.Sprintf("= %d %d %d", int(refusal), wc[0].Opcode, wc[0].ByteLen))
	}
	out := testenv.Loopback(t).RunInput(strings.Join(requests, "\n"), testenv.Built(t, "bin/tcpverbs"), "run", "--log", "error", "--", compile(t, "posting.c"))
	got := regexp.MustCompile(`(?m)^= .*`).FindAllString(out, -1)
	require.Len(t, got, 2*len(want))
	for i, request := range requests {
		require.Equal(t, []string{want[i], want[i]}, got[2*i:][:2], request)
	}
	assert.Subset(t, want, []string{"= 22 0 0", "= 0 0 64", "= 0 2 24"})
}
