package interop

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

const ucxPort, libfabricPort = 13337, 47592

// ucxPerftest checks no data, so TestOpenMPI and ucxActiveMessages do.
func ucxPerftest(t *testing.T, program string, env ...string) {
	for _, c := range []struct {
		test        string
		size, count int
	}{
		{"tag_lat", 8, 200}, {"tag_bw", 1 << 20, 20}, {"ucp_am_lat", 100, 200}, {"ucp_am_bw", 20000, 200},
		{"ucp_put_lat", 8, 200}, {"ucp_put_bw", 100000, 50}, {"ucp_get", 100000, 50},
		{"ucp_fadd", 8, 200}, {"ucp_cswap", 8, 200}, {"ucp_swap", 8, 200}, {"ucp_add", 8, 200},
	} {
		onLinks(t, c.test, func(t *testing.T, a, b *testenv.Host) string {
			env := env
			if c.test == "ucp_put_bw" { // it marks the last message in a buffer that earlier ones are still to be sent from
				env = append(slices.Clip(env), "TCPVERBS_IGNORE=send-buffer")
			}
			server, client := duo{
				server: program, client: fmt.Sprintf("%s PEER -t %s -s %d -n %d -w 5", program, c.test, c.size, c.count),
				port: ucxPort, env: env, moved: uint64(c.size * c.count),
			}.run(t, a, b)
			assert.NotContains(t, server+client, "ERROR")
			return server + client
		})
	}
}

func ucxActiveMessages(t *testing.T, env ...string) {
	a, b := testenv.TwoHosts(t)
	program, dir := testenv.CompileC(t, "testdata/ucx_am.c", "-lucp", "-lucs"), t.TempDir()
	server, client := a.Start(a.Verbs(env, program, dir+"/a", dir+"/b")), b.Start(b.Verbs(env, program, dir+"/b", dir+"/a"))
	for _, p := range []*testenv.Process{server, client} {
		assert.Contains(t, p.Finish(), "all data is right")
		requireMoved(t, p.Output(), 2<<20)
	}
}

func TestUCX(t *testing.T) {
	for _, transports := range []string{"rc_verbs,ud_verbs", "ud_verbs"} {
		t.Run(transports, func(t *testing.T) { ucxPerftest(t, "ucx_perftest", "UCX_TLS="+transports) })
		t.Run(transports+" with checked active messages", func(t *testing.T) { ucxActiveMessages(t, "UCX_TLS="+transports) })
	}
}

func fiPingpong(t *testing.T, env ...string) {
	for endpoint, moved := range map[string]uint64{"msg": 1 << 20, "rdm": 1 << 20, "dgram": 10000} {
		onLinks(t, endpoint, func(t *testing.T, a, b *testenv.Host) string {
			server, _ := duo{server: "fi_pingpong -p verbs -c -S all -I 3 -e " + endpoint, port: libfabricPort, env: env, moved: moved}.run(t, a, b)
			return server
		})
	}
}

func TestLibfabric(t *testing.T) { fiPingpong(t) }

func TestEverySymbolBindsAtLoad(t *testing.T) {
	a, _ := testenv.TwoHosts(t)
	for line, want := range map[string]string{"ib_send_lat --version": "Version", "fi_info -p verbs": "tcpverbs0", "ucx_info -d": "rc_verbs"} {
		testenv.Need(t, strings.Fields(line)[0])
		p := a.Start(a.Verbs([]string{"LD_BIND_NOW=1", "TCPVERBS_LOG=warn"}, strings.Fields(line)...))
		p.Wait()
		assert.Contains(t, p.Output(), want)
		assert.NotContains(t, p.Output(), "tcpverbs:", "probing limits is no mistake")
		assert.NotContains(t, p.Output(), "symbol")
	}
}

// The flags of docs/deployment.md.
var mpiStacks = map[string]string{
	"UCX":       "",
	"libfabric": "--mca pml cm --mca mtl ofi --mca osc pt2pt --mca btl self --mca mtl_ofi_provider_include verbs;ofi_rxm",
}

// mpirun starts one rank on each of four hosts.
func mpirun(t *testing.T, flags string, args ...string) *testenv.Process {
	return mpirunOn(t, testenv.NewNetwork(t, 4, testenv.Options{}).Hosts, flags, args...)
}

// agentFor returns a program to use in place of ssh, which also passes no environment on.
func agentFor(t *testing.T, hosts []*testenv.Host) string {
	agent := "#!/bin/sh\nhost=$1\nshift\ncase $host in\n"
	for _, h := range hosts {
		agent += fmt.Sprintf("%s) exec env -i \"PATH=$PATH\" \"HOME=$HOME\" '%s' sh -c \"$*\" ;;\n", h.Name, strings.Join(h.Prefix(), "' '"))
	}
	return write(t, "agent", agent+"esac\n")
}

// mpiLine returns the words of mpirun for one rank on each of hosts, and the program.
func mpiLine(t *testing.T, hosts []*testenv.Host) (launcher []string, program string) {
	testenv.Need(t, "mpirun", "mpicc")
	program = filepath.Join(t.TempDir(), "mpi")
	hosts[0].Run("mpicc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, filepath.Join(testenv.Root(t), "interop/testdata/mpi.c"))
	var names []string
	for _, h := range hosts {
		names = append(names, h.Name)
	}
	return []string{
		"mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agentFor(t, hosts),
		"--mca", "orte_tmpdir_base", t.TempDir(), "-n", strconv.Itoa(len(hosts)), "--host", strings.Join(names, ","),
	}, program
}

func mpirunOn(t *testing.T, hosts []*testenv.Host, flags string, args ...string) *testenv.Process {
	launcher, program := mpiLine(t, hosts)
	p := hosts[0].Start(hosts[0].Command(slices.Concat(
		launcher, strings.Fields(flags), []string{testenv.Built(t, "bin/tcpverbs"), "run", "--log", "info", fmt.Sprint("--check=", testenv.Checking()), "--", program}, args)...))
	p.Patience = 2 * testenv.Patience
	return p
}

func TestOpenMPI(t *testing.T) {
	for name, flags := range mpiStacks {
		t.Run(name, func(t *testing.T) {
			out := mpirun(t, flags).Finish()
			assert.Equal(t, 4, strings.Count(out, "all data is right"), out)
			requireMoved(t, out, 2*4*3*64<<20)
		})
		t.Run(name+", with a rank killed", func(t *testing.T) {
			p := mpirun(t, flags, "kill")
			require.NotZero(t, p.Wait())
			assert.Contains(t, p.Output(), "rank 3 is dying")
			assert.NotContains(t, p.Output(), "all data is right")
		})
	}
	t.Run("UCX on UD alone", func(t *testing.T) {
		out := mpirun(t, "-x UCX_TLS=ud_verbs,self", "short").Finish()
		assert.Equal(t, 4, strings.Count(out, "all data is right"), out)
		requireMoved(t, out, 2*4*3<<20)
	})
}
