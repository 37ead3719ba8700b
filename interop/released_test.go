//go:build released

package interop

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// A build is the folder that has its commands.
type build string

// first is the release that had no shared memory, XRC or traces.
const first = "4c4e4a4"

// eachRelease runs test with this build, and each of the releases that "make test-released" builds.
func eachRelease(t *testing.T, test func(t *testing.T, current, released build)) {
	marks, _ := filepath.Glob(testenv.Built(t, "releases/*/built"))
	require.GreaterOrEqual(t, len(marks), 2, `run "make test-released"`)
	for _, mark := range marks {
		dir := filepath.Dir(mark)
		t.Run(filepath.Base(dir)[:len(first)], func(t *testing.T) {
			test(t, build(testenv.Built(t, "bin")), build(filepath.Join(dir, "build/bin")))
		})
	}
}

func (b build) isFirst() bool { return strings.Contains(string(b), "/releases/"+first) }

func (b build) command(h *testenv.Host, env []string, name string, args ...string) *exec.Cmd {
	cmd := h.Command(append([]string{filepath.Join(string(b), name)}, args...)...)
	cmd.Env = slices.Concat(cmd.Env, []string{"TCPVERBS_LOG=info"}, env)
	return cmd
}

func (b build) start(h *testenv.Host, env []string, name string, args ...string) *testenv.Process {
	return h.Start(b.command(h, env, name, args...))
}

// mixed is a server of one build and a client of another.
type mixed struct{ server, client build }

func bothWays(t *testing.T, test func(t *testing.T, m mixed)) {
	eachRelease(t, func(t *testing.T, current, released build) {
		t.Run("released client", func(t *testing.T) { test(t, mixed{current, released}) })
		t.Run("released server", func(t *testing.T) { test(t, mixed{released, current}) })
	})
}

// key gives the setting for a key file that the server's build has made.
func (m mixed) key(t *testing.T) []string {
	path := filepath.Join(t.TempDir(), "key")
	m.server.start(testenv.Loopback(t), nil, "tcpverbs", "keygen", path).Finish()
	return []string{"TCPVERBS_KEY_FILE=" + path}
}

// serve starts the server of d, and gives the command of its client.
func (m mixed) serve(t *testing.T, d duo, a, b *testenv.Host) (server *testenv.Process, client *exec.Cmd) {
	testenv.Need(t, words(d.server, a)[0])
	server = m.server.start(a, d.env, "tcpverbs", words("run -- "+d.server, a)...)
	if d.port == overCM {
		server.WaitOutput("rdma_cm: listening")
	} else {
		a.WaitListening(d.port)
	}
	return server, m.client.command(b, d.env, "tcpverbs", words("run -- "+cmp.Or(d.client, d.server+" PEER"), a)...)
}

func requireClean(t *testing.T, output string, moved uint64) {
	t.Helper()
	requireMoved(t, output, moved)
	require.NotRegexp(t, `_ERR|invalid data|mismatch|verification failed|Did not get Message`, output)
}

func (m mixed) runAll(t *testing.T, env []string, duos ...duo) {
	for _, d := range duos {
		t.Run(d.server, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			d.env = env
			server, client := m.serve(t, d, a, b)
			requireClean(t, b.Start(client).Finish(), d.moved)
			requireClean(t, server.Finish(), d.moved)
		})
	}
}

func stockDuos(lines ...string) []duo {
	var duos []duo
	for _, line := range lines {
		duos = append(duos, duo{server: line, port: perftestPort, moved: 400})
	}
	return duos
}

var checkedRping = duo{server: "rping -s -V -C 100 -S 60000", client: "rping -c -V -C 100 -S 60000 -a PEER", moved: 12e6}

func TestReleasedPeer(t *testing.T) {
	duos := stockDuos(
		"ib_send_lat -F -n 200", "ib_write_lat -F -n 200", "ib_read_lat -F -n 200", "ib_atomic_lat -F -n 200",
		"ib_send_bw -F -n 200", "ib_write_bw -F -n 200", "ib_read_bw -F -n 200", "ib_atomic_bw -F -n 200 -A CMP_AND_SWAP",
		"ib_send_bw -F -b -s 64 -n 5000", "ib_write_bw -F -c UC -n 200", "ib_send_bw -F -c UD -s 1024 -n 5000",
		"ib_read_bw -F -s 1048576 -n 50", "ibv_uc_pingpong -c -s 65536 -n 50", // padded, and split
		"ibv_rc_pingpong -c -s 100000 -n 50", "ibv_uc_pingpong -c -n 200", "ibv_ud_pingpong -c -n 200", "ibv_srq_pingpong -c -n 200",
	)
	duos = append(duos, checkedRping, duo{server: "udaddy -c 3", client: "udaddy -c 3 -s PEER", moved: 6000})
	bothWays(t, func(t *testing.T, m mixed) { m.runAll(t, nil, duos...) })
}

// A release has neither such queues nor so much inline data.
func TestReleasedPeerOfOurFullestQueues(t *testing.T) {
	program := compile(t, "fullest.c")
	eachRelease(t, func(t *testing.T, current, released build) {
		a, b := testenv.TwoHosts(t)
		dir := t.TempDir()
		target := released.start(a, nil, "tcpverbs", "run", "--", program, dir+"/a", dir+"/b")
		requireClean(t, current.start(b, nil, "tcpverbs", "run", "--", program, dir+"/b", dir+"/a", "write").Finish(), 3*32768*828)
		target.Finish()
	})
}

func TestReleasedPeerOnOneHost(t *testing.T) {
	duos := stockDuos("ibv_rc_pingpong -c -s 1048576 -n 20", "ibv_uc_pingpong -c -n 50", "ibv_ud_pingpong -c -n 50", "ib_read_bw -F -s 1048576 -n 50", "ib_atomic_bw -F -n 200")
	bothWays(t, func(t *testing.T, m mixed) {
		h := oneHost(t)
		for _, d := range append(duos, checkedRping) {
			server, client := m.serve(t, d, h, h)
			output := h.Start(client).Finish() + server.Finish()
			requireClean(t, output, 2*d.moved)
			requireLink(t, "tcp", output)
		}
	})
}

// The later releases speak XRC, and what they traced still opens.
func TestReleasedXRCAndTraces(t *testing.T) {
	bothWays(t, func(t *testing.T, m mixed) {
		if !m.server.isFirst() && !m.client.isFirst() {
			name := filepath.Join(t.TempDir(), "job")
			m.runAll(t, []string{"TCPVERBS_TRACE=" + name}, stockDuos("ib_send_bw -F -c XRC -n 200")...)
			text := command(t, testenv.Loopback(t), "tcpverbs", "trace", name).Finish()
			assert.Equal(t, []int{200, 200}, []int{strings.Count(text, "post SEND"), strings.Count(text, "completed RECV")})
		}
	})
}

// Each build also opens a key file of the other's making.
func TestReleasedPeerWithAKey(t *testing.T) {
	duos := stockDuos("ib_atomic_lat -F -n 200", "ib_write_bw -F -n 200", "ibv_uc_pingpong -c -n 200", "ibv_ud_pingpong -c -n 200")
	bothWays(t, func(t *testing.T, m mixed) { m.runAll(t, m.key(t), append(duos, checkedRping)...) })
}

func TestReleasedPeerResumes(t *testing.T) {
	testenv.Need(t, "ss")
	// The client cannot end before the resets: it prints 4 MB into a pipe that is not yet read.
	const rounds, size = 1000, 4000
	d := duo{
		server: fmt.Sprintf("rping -s -V -C %d -S %d", rounds, size),
		client: fmt.Sprintf("rping -c -v -V -C %d -S %d -a PEER", rounds, size),
	}
	bothWays(t, func(t *testing.T, m mixed) {
		for _, d.env = range [][]string{nil, m.key(t)} {
			a, b := testenv.TwoHosts(t)
			server, cmd := m.serve(t, d, a, b)
			r, w, err := os.Pipe()
			require.NoError(t, err)
			t.Cleanup(func() { _ = r.Close() })
			cmd.Stdout = w
			client := b.Start(cmd)
			require.NoError(t, errors.Join(w.Close(), r.SetDeadline(time.Now().Add(testenv.Patience))))
			for _, h := range []*testenv.Host{a, b, a, b} {
				_, err := io.CopyN(io.Discard, r, rounds*size/8)
				require.NoError(t, err)
				reset(h)
			}
			_, err = io.Copy(io.Discard, r)
			require.NoError(t, err)
			for _, output := range []string{client.Finish(), server.Finish()} {
				requireClean(t, output, 2*rounds*size)
				assert.GreaterOrEqual(t, testenv.Total(output).Reconnects, uint64(4))
			}
		}
	})
}

// A release would end the connection at a frame that it does not know, but takes a repeated ACK.
func TestReleasedPeerUnderLoss(t *testing.T) {
	d := duo{server: "rping -s -V -C 20", client: "rping -c -V -C 20 -a PEER"}
	bothWays(t, func(t *testing.T, m mixed) {
		a, b := lossHosts(t)
		dropEvery(a, 13, 1)
		dropEvery(b, 13, 1)
		server, client := m.serve(t, d, a, b)
		output := b.Start(client).Finish() + server.Finish()
		requireClean(t, output, 1000)
		assert.Zero(t, testenv.Total(output).Reconnects)
	})
}

func TestReleasedPerfPeer(t *testing.T) {
	const port = 18516
	bothWays(t, func(t *testing.T, m mixed) {
		a, b := testenv.TwoHosts(t)
		m.server.start(a, nil, "tcpverbs-perf", "serve")
		a.WaitListening(port)
		for _, test := range []string{"send_bw", "write_bw", "read_bw", "atomic_bw"} {
			out := m.client.start(b, nil, "tcpverbs-perf", words(test+" --verify -n 200 PEER", a)...).Finish()
			assert.Contains(t, out, "Every byte over verbs was checked.")
		}
	})
}

// What reads a result that the release saved reads ours: each field is there, with the same type.
func TestReleasedPerfResults(t *testing.T) {
	eachRelease(t, func(t *testing.T, current, released build) {
		for _, test := range []string{"send_lat", "write_bw"} {
			fields := func(b build) []string {
				out := b.start(testenv.Loopback(t), []string{"TCPVERBS_LOG=error"}, "tcpverbs-perf", test, "--json", "--baseline", "-n", "20").Finish()
				var document map[string]any
				require.NoError(t, json.Unmarshal([]byte(out), &document))
				return append(jsonFields("", document), fmt.Sprint("format ", document["format"]))
			}
			assert.Subset(t, fields(current), fields(released))
		}
	})
}

func jsonFields(path string, value any) []string {
	fields := []string{fmt.Sprintf("%s %T", path, value)}
	switch value := value.(type) {
	case map[string]any:
		for name, part := range value {
			fields = append(fields, jsonFields(path+"."+name, part)...)
		}
	case []any:
		for _, part := range value {
			fields = append(fields, jsonFields(path+"[]", part)...)
		}
	}
	return fields
}
