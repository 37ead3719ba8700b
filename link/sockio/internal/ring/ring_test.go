package ring

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestLayoutsMatchTheKernelsHeader(t *testing.T) {
	testenv.Need(t, "cc")
	var (
		r Request
		c completion
		p params
	)
	source := "#include <linux/io_uring.h>\n#include <stddef.h>\n#define AT(type, field) offsetof(struct io_uring_##type, field)\n"
	for expression, ours := range map[string]uintptr{
		"sizeof(struct io_uring_sqe)": unsafe.Sizeof(r), "AT(sqe, fd)": unsafe.Offsetof(r.FD), "AT(sqe, addr)": unsafe.Offsetof(r.Addr),
		"AT(sqe, len)": unsafe.Offsetof(r.Len), "AT(sqe, msg_flags)": unsafe.Offsetof(r.MsgFlags), "AT(sqe, user_data)": unsafe.Offsetof(r.userData),
		"sizeof(struct io_uring_cqe)": unsafe.Sizeof(c), "AT(cqe, res)": unsafe.Offsetof(c.result),
		"sizeof(struct io_uring_params)": unsafe.Sizeof(p), "AT(params, features)": unsafe.Offsetof(p.features),
		"AT(params, sq_off.tail)":  unsafe.Offsetof(p.sq) + unsafe.Offsetof(p.sq.tail),
		"AT(params, sq_off.array)": unsafe.Offsetof(p.sq) + unsafe.Offsetof(p.sq.array),
		"AT(params, cq_off.tail)":  unsafe.Offsetof(p.cq) + unsafe.Offsetof(p.cq.tail),
		"AT(params, cq_off.cqes)":  unsafe.Offsetof(p.cq) + unsafe.Offsetof(p.cq.entries),
		"IORING_OP_SEND":           OpSend, "IORING_OP_RECV": OpRecv, "IORING_OP_SENDMSG": OpSendmsg, "IORING_OP_RECVMSG": OpRecvmsg,
		"IORING_OFF_SQ_RING": offRings, "IORING_OFF_SQES": offEntries, "IORING_FEAT_SINGLE_MMAP": featSingleMmap, "IORING_ENTER_GETEVENTS": enterGetEvents,
	} {
		source += fmt.Sprintf("_Static_assert(%s == %d, %q);\n", expression, ours, expression)
	}
	path := filepath.Join(t.TempDir(), "layout.c")
	require.NoError(t, os.WriteFile(path, []byte(source), 0o600))
	testenv.Run(t, exec.Command("cc", "-fsyntax-only", path))
}

var buffer = []byte(strings.Repeat("x", 8))

func TestEachRequestHasItsOwnResult(t *testing.T) {
	r, err := New(4)
	if err != nil {
		testenv.Skip(t, "%v", err)
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	for range 100 { // so that the queues wrap
		for i, step := range []struct {
			op uint8
			fd int
		}{{OpRecv, ends[1]}, {OpSend, ends[0]}, {OpRecv, ends[1]}} {
			req := r.Queue()
			req.Opcode, req.FD, req.MsgFlags = step.op, int32(step.fd), unix.MSG_DONTWAIT
			req.Addr, req.Len = uint64(uintptr(unsafe.Pointer(&buffer[0]))), uint32(4+i)
		}
		results := make([]int32, 3)
		ran, err := r.Run(results)
		require.NoError(t, err)
		assert.Equal(t, []any{3, []int32{-int32(unix.EAGAIN), 5, 5}}, []any{ran, results})
	}
}
