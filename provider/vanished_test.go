package provider_test

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// fileMemory returns a shared mapping of a new file.
func fileMemory(t *testing.T, size int) (buf []byte, fd int) {
	t.Helper()
	buf, fd = pair.Memory(t, size), must(unix.MemfdCreate("region", unix.MFD_CLOEXEC))
	t.Cleanup(func() { _ = unix.Close(fd) })
	require.NoError(t, unix.Ftruncate(fd, int64(size)))
	require.NoError(t, mapOver(buf, fd))
	return buf, fd
}

func TestRegistrationRefusesWhatCannotBePinned(t *testing.T) {
	a := pair.Open(t, pair.Config{})
	buf, fd := fileMemory(t, 2*page)
	require.NoError(t, unix.Ftruncate(fd, int64(page)))
	assert.ErrorIs(t, second(a.PD.RegMR(buf, 0)), syscall.EFAULT)
	assert.NoError(t, second(a.PD.RegMR(buf[:page], verbs.AccessMWBind)))
	require.NoError(t, unix.Mprotect(buf, unix.PROT_READ))
	assert.ErrorIs(t, second(a.PD.RegMR(buf[:page], verbs.AccessMWBind)), syscall.EFAULT)
}

// A Go program's own system calls cannot be seen, so these are found by their faults.
func TestMemoryThatFaults(t *testing.T) {
	for _, c := range []struct {
		op         verbs.Opcode
		end        int  // whose memory it is
		written    bool // by the request
		withoutKey verbs.Status
	}{
		{verbs.OpWrite, 0, false, verbs.LocProtErr}, {verbs.OpWrite, 1, true, verbs.RemAccessErr},
		{verbs.OpRead, 0, true, verbs.LocProtErr}, {verbs.OpRead, 1, false, verbs.RemAccessErr},
		{verbs.OpSend, 1, true, verbs.RemOpErr},
	} {
		for _, size := range []int{64, 300 << 10} {
			for _, how := range []string{"protected", "protected file", "truncated"} {
				t.Run(fmt.Sprint(c.op, " ", c.end, " ", size, " ", how), func(t *testing.T) {
					onPairs(t, pair.Config{Size: 1 << 20}, func(t *testing.T, a, b *pair.End) {
						a.Do(a.Request(verbs.OpWrite, b, 1<<20))
						victim, fd := []*pair.End{a, b}[c.end], -1
						if how != "protected" {
							victim.Buf, fd = fileMemory(t, 1<<20)
							victim.MR = must(victim.PD.RegMR(victim.Buf, verbs.AccessRemote))
						}
						pair.Fill(a.Buf, 1)
						pair.Fill(b.Buf, 2)
						from := size / 2 &^ (page - 1)
						if how == "truncated" {
							require.NoError(t, unix.Ftruncate(fd, int64(from)))
						} else {
							require.NoError(t, unix.Mprotect(victim.Buf[from:], unix.PROT_NONE))
						}
						b.PostRecv(1, 0, size)
						a.Post(a.Request(c.op, b, size))
						switch {
						case how == "protected": // as on a card
							a.Sent(verbs.Success)
							require.NoError(t, unix.Mprotect(victim.Buf, unix.PROT_READ))
							requireSame(t, a.Buf[:size], b.Buf[:size])
						case how == "truncated" && c.written:
							a.Sent(verbs.Success)
							requireSame(t, a.Buf[:from], b.Buf[:from])
						default:
							a.Sent(c.withoutKey)
						}
					})
				})
			}
		}
	}
}

func TestClosingAQPWhoseSourceHasGone(t *testing.T) {
	onPairs(t, pair.Config{Size: 64 << 20, Options: []provider.Option{provider.WithRate(1e6)}}, func(t *testing.T, a, b *pair.End) {
		exchange(t, a, b, 1)
		a.Post(a.Request(verbs.OpWrite, b, len(a.Buf)))
		require.NoError(t, unix.Mprotect(a.Buf, unix.PROT_NONE))
		assert.NoError(t, a.QP.Close())
		assert.NoError(t, a.MR.Close())
	})
}
