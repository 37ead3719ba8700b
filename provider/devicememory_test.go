package provider_test

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestDeviceMemory(t *testing.T) {
	const size, offset = 300_000, 4096
	a, b := pair.New(t, pair.Config{Size: 2 * size})
	dm := must(b.Device.AllocDM(offset + size))
	mr := must(b.PD.RegDMMR(dm, offset, size, verbs.AccessRemote|verbs.AccessZeroBased))
	want, got := pair.Fill(a.Buf[:size], 1), make([]byte, size)
	a.Do(verbs.SendWR{Opcode: verbs.OpWrite, SGList: a.Range(0, size), RKey: mr.RKey()})
	a.Do(verbs.SendWR{Opcode: verbs.OpRead, SGList: a.Range(size, size), RKey: mr.RKey()})
	requireSame(t, want, a.Buf[size:])
	must(dm.ReadAt(got, offset))
	requireSame(t, want, got)

	must(dm.WriteAt([]byte{41, 7: 0}, offset))
	a.Do(verbs.SendWR{Opcode: verbs.OpFetchAdd, SGList: a.Range(0, 8), RKey: mr.RKey(), CompareAdd: 1})
	a.PostRecv(0, 8, 1)
	b.Do(verbs.SendWR{Opcode: verbs.OpSend, SGList: []verbs.SGE{mr.SGE(0, 1)}})
	a.Received(verbs.Success)
	assert.Equal(t, [2]byte{41, 42}, [2]byte{a.Buf[0], a.Buf[8]})

	assert.ErrorIs(t, second(dm.WriteAt(got, offset+4)), syscall.EFAULT)
	assert.ErrorIs(t, second(b.PD.RegDMMR(dm, 0, 8, verbs.AccessRemote)), syscall.EINVAL)
	all := b.Device.Attr().MaxDM
	assert.ErrorIs(t, second(b.Device.AllocDM(all)), syscall.ENOMEM)
	assert.ErrorIs(t, dm.Close(), syscall.EBUSY)
	require.NoError(t, mr.Close())
	require.NoError(t, dm.Close())
	assert.NoError(t, second(b.Device.AllocDM(all)))
}

func TestMemoryOutOfReachIsRefused(t *testing.T) {
	e := pair.Open(t, pair.Config{})
	null := must(os.Open(os.DevNull))
	defer null.Close()
	for fd, want := range map[int]error{-1: syscall.EOPNOTSUPP, 1 << 30: syscall.EBADF, int(null.Fd()): syscall.EINVAL} {
		assert.ErrorIs(t, second(e.PD.RegDMABufMR(fd, 0, 4096, 0, 0)), want)
	}
	// CUDA reserves the addresses of a GPU's memory so.
	reserved := pair.Memory(t, 4096)
	require.NoError(t, unix.Mprotect(reserved, unix.PROT_NONE))
	_, err := e.PD.RegMR(reserved, verbs.AccessRemote)
	assert.ErrorIs(t, err, syscall.EFAULT)
	assert.ErrorContains(t, err, "GPU")
}
