//go:build torch

package interop

import (
	"testing"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// TestTorch runs PyTorch RPC, which "make test-torch" installs.
func TestTorch(t *testing.T) {
	a, b := testenv.TwoHosts(t)
	env := []string{"MASTER_ADDR=" + a.Addr.String(), "MASTER_PORT=29500", "GLOO_SOCKET_IFNAME=eth0", "TP_SOCKET_IFNAME=eth0"}
	ranks := []*testenv.Process{a.Start(a.Verbs(env, python, "testdata/torch_rpc.py", "0")), b.Start(b.Verbs(env, python, "testdata/torch_rpc.py", "1"))}
	for _, p := range ranks {
		requireMoved(t, p.Finish(), 40<<20)
	}
}
