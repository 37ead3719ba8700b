//go:build kernel

package interop

import (
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// inGuest runs a script under a kernel that has the modules, with "tcpverbs" in its path. "make test-kernel" fetches that kernel.
func inGuest(t *testing.T, modules, script string) string {
	p := testenv.Start(t, exec.Command("../scripts/in-guest",
		`modprobe -d "$GUEST" -a `+modules+`; ip link set lo up; PATH='`+testenv.Built(t, "bin")+`':$PATH; `+script))
	p.Patience = 10 * time.Minute
	return p.Finish()
}

func TestKernelDeviceIsSaidToBeHidden(t *testing.T) {
	out := inGuest(t, "crc32_generic rdma_rxe ib_uverbs dummy", `ip link add eth0 up type dummy; ip addr add 192.0.2.1/24 dev eth0
		rdma link add rxe0 type rxe netdev eth0
		ibv_devices; echo wrapped; tcpverbs run -- ibv_devices`)
	assert.Regexp(t, `(?s)rxe0.*wrapped\n.*will not see this host's own RDMA devices.*rxe0.*tcpverbs0\s+\w+\s*$`, out)
}

func TestKernelDMABuf(t *testing.T) {
	out := inGuest(t, "vgem", `for link in tcp shm; do
		strace -f --seccomp-bpf -e ioctl -X raw -o /dev/shm/calls tcpverbs run --local $link -- `+compile(t, "dmabuf.c")+`
		grep -qE '0x40086200|DMA_BUF_IOCTL_SYNC' /dev/shm/calls; done`)
	assert.Equal(t, 2, strings.Count(out, "all data is right"), out)
}
