package interop

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// systemCalls expands systemd's names for sets of them.
func systemCalls(t *testing.T, sets ...string) (calls []string) {
	for line := range strings.Lines(testenv.Run(t, exec.Command("systemd-analyze", append([]string{"syscall-filter"}, sets...)...))) {
		switch name := strings.TrimSpace(line); {
		case !strings.HasPrefix(line, " ") || strings.HasPrefix(name, "#"):
		case strings.HasPrefix(name, "@"):
			calls = append(calls, systemCalls(t, name)...)
		default:
			calls = append(calls, name)
		}
	}
	return calls
}

// hardened returns the words that run a command with ProcSubset=pid, MemoryDenyWriteExecute, no capabilities,
// only the given families of sockets, and death for any call that the stricter units of distributions forbid.
func hardened(t *testing.T, families ...string) []string {
	testenv.Need(t, "systemd-analyze", "unshare")
	denied := systemCalls(t, "@resources", "@privileged", "@aio", "@keyring", "@memlock", "@setuid")
	var calls strings.Builder
	for _, name := range systemCalls(t, "@system-service") {
		if !slices.Contains(denied, name) {
			fmt.Fprintf(&calls, "#ifdef SYS_%s\nALLOW(SYS_%[1]s)\n#endif\n", name)
		}
	}
	program := testenv.CompileC(t, "testdata/hardened.c",
		fmt.Sprintf("-DCALLS=%q", write(t, "calls.h", calls.String())), "-DFAMILIES=ALLOW("+strings.Join(families, ") ALLOW(")+")")
	const hide = `mount -t proc -o subset=pid,hidepid=invisible proc /proc && "$@"; exit`
	return append([]string{"unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", hide, "sh"}, testenv.Unprivileged(program)...)
}

func TestHardenedUnit(t *testing.T) {
	t.Parallel()
	start := func(h *testenv.Host, unit []string, args ...string) *testenv.Process {
		return h.Start(h.Command(slices.Concat(unit, []string{testenv.Built(t, "bin/tcpverbs"), "run", "--log", "info", "--"}, args)...))
	}
	pingPong := func(t *testing.T, unit []string, a, b *testenv.Host, line string) string {
		server := start(a, unit, strings.Fields(line)...)
		a.WaitListening(perftestPort)
		out := start(b, unit, words(line+" PEER", a)...).Finish()
		requireMoved(t, server.Finish(), 1000)
		return out
	}
	usual := hardened(t, "AF_INET", "AF_INET6", "AF_UNIX")
	for _, line := range []string{"ibv_rc_pingpong -g 0 -e -n 20 -s 1000000", "ibv_ud_pingpong -g 0 -n 20"} {
		onLinks(t, line, func(t *testing.T, a, b *testenv.Host) string { return pingPong(t, usual, a, b, line) })
	}
	for family, ipv6 := range map[string]bool{"AF_INET": false, "AF_INET6": true} {
		t.Run("only "+family, func(t *testing.T) {
			unit, hosts := hardened(t, family), testenv.NewNetwork(t, 2, testenv.Options{IPv6: ipv6}).Hosts
			pingPong(t, unit, hosts[0], hosts[1], "ibv_rc_pingpong -g 0 -n 20")
			pingPong(t, unit, hosts[0], hosts[0], "ibv_rc_pingpong -g 0 -n 20")
		})
	}
	t.Run("rdma_cm", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		server := start(a, usual, strings.Fields("rping -s -V -C 5 -S 60000")...)
		server.WaitOutput("rdma_cm: listening")
		requireMoved(t, start(b, usual, words("rping -c -V -C 5 -S 60000 -a PEER", a)...).Finish(), 6e5)
		server.Finish()
	})
	t.Run("the program's own habits", func(t *testing.T) {
		h, _ := testenv.TwoHosts(t)
		start(h, usual, compile(t, "process.c", "-lrdmacm"), "connected_then_forked").Finish()
		start(h, usual, compile(t, "unmap.c"), "munmap").Finish()
		const port = "/sys/class/infiniband/tcpverbs0/ports/1/"
		assert.Contains(t, start(h, usual, "cat", port+"state", port+"counters/port_xmit_data").Finish(), "ACTIVE\n0\n")
	})
}
