package interop

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// This file has tcpverbs at both ends of the RoCE wire.

var onRoCE = []string{"TCPVERBS_WIRE=roce"}

func runOnRoCE(t *testing.T, line string, a, b *testenv.Host) {
	t.Helper()
	d := duo{server: line, port: perftestPort, env: onRoCE, moved: 400}
	if strings.Contains(line, " -R") {
		d.port = overCM
	}
	server, client := d.run(t, a, b)
	assert.NotContains(t, server, "invalid data")
	assert.NotContains(t, server, "Did not get Message")
	assert.NotContains(t, server+client, "tcpverbs: warn")
	for _, out := range []string{server, client} {
		assert.Contains(t, out, "tcp_links=0 shm_links=0")
	}
}

func TestStockProgramsOnRoCE(t *testing.T) {
	lines := []string{
		"ibv_rc_pingpong -c -s 100000 -n 50", "ibv_rc_pingpong -e", "ibv_uc_pingpong -c", "ibv_ud_pingpong -c -s 1024", "ibv_srq_pingpong -c -q 100 -r 200",
		"ib_send_lat -F -R -n 200", "ib_send_bw -F -b -n 200", "ib_write_bw -F -l 16 -s 8 -n 1600",
	}
	for _, verb := range []string{"send", "write", "read", "atomic"} {
		lines = append(lines, "ib_"+verb+"_lat -F -n 200", "ib_"+verb+"_bw -F -n 200")
	}
	for _, line := range lines {
		t.Run(line, func(t *testing.T) {
			t.Parallel()
			a, b := testenv.TwoHosts(t)
			runOnRoCE(t, line, a, b)
		})
	}
}
