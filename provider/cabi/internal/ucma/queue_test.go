package ucma

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestWithdrawnEventsTakeTheirTokens(t *testing.T) {
	ch := &channel{}
	fd, err := ch.events.tokens.FD()
	require.NoError(t, err)
	defer ch.events.tokens.Close()
	require.NoError(t, unix.SetNonblock(fd, true))
	ids := []*identifier{{channel: ch}, {channel: ch}, {channel: ch}}
	for i := range uint64(9) {
		ch.events.push(&event{owner: ids[i%3], resp: eventResp{UID: i}})
	}
	var taken []uint64
	next := func() bool {
		if _, err := unix.Read(fd, make([]byte, 8)); err != nil {
			return false
		}
		e, ok := ch.events.take()
		require.True(t, ok, "a token with no event")
		taken = append(taken, e.resp.UID)
		return true
	}
	next()
	require.Len(t, ids[0].withdraw(anyEvent), 2)
	require.Len(t, ids[2].withdraw(func(e *event) bool { return e.resp.UID == 5 }), 1)
	for next() {
	}
	require.Equal(t, []uint64{0, 1, 2, 4, 7, 8}, taken)
	require.Empty(t, ids[1].untaken)
}
