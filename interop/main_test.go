package interop

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// overCM in place of a TCP port means that the server is ready once it listens on rdma_cm.
const overCM = 0

// duo is a server and its client. In client, PEER stands for the server's address;
// with no client it is the server's line and then PEER.
type duo struct {
	server, client string
	port           int
	env            []string
	moved          uint64 // the least that each side must have sent and received together
}

func words(line string, peer *testenv.Host) []string {
	if testenv.Checking() { // as on any RoCE card, they must be told to use a GID
		line = regexp.MustCompile(`ibv_\w+_pingpong`).ReplaceAllString(line, "$0 -g 0")
	}
	return strings.Fields(strings.ReplaceAll(line, "PEER", peer.Addr.String()))
}

func (d duo) serve(t *testing.T, h *testenv.Host) *testenv.Process {
	t.Helper()
	args := words(d.server, h)
	testenv.Need(t, args[0])
	server := h.Start(h.Verbs(d.env, args...))
	if d.port == overCM {
		server.WaitOutput("rdma_cm: listening")
	} else {
		h.WaitListening(d.port)
	}
	return server
}

func (d duo) dial(from, to *testenv.Host) *testenv.Process {
	if d.client == "" {
		d.client = d.server + " PEER"
	}
	return from.Start(from.Verbs(d.env, words(d.client, to)...))
}

// run requires both to succeed, with their bytes on tcpverbs and no complaint, and returns what they printed.
func (d duo) run(t *testing.T, a, b *testenv.Host) (server, client string) {
	t.Helper()
	s := d.serve(t, a)
	client, server = d.dial(b, a).Finish(), s.Finish()
	requireMoved(t, server, d.moved)
	requireMoved(t, client, d.moved)
	assert.NotContains(t, server+client, "_ERR")
	return server, client
}

// onLinks runs test between two hosts, which is over TCP, and on one, which is in shared memory.
func onLinks(t *testing.T, name string, test func(t *testing.T, a, b *testenv.Host) (output string)) {
	t.Run(name+"/tcp", func(t *testing.T) {
		a, b := testenv.TwoHosts(t)
		requireLink(t, "tcp", test(t, a, b))
	})
	t.Run(name+"/shm", func(t *testing.T) {
		h := oneHost(t)
		requireLink(t, "shm", test(t, h, h))
	})
}

// onLoopback runs test on the test's own machine, once for each link.
func onLoopback(t *testing.T, name string, test func(t *testing.T, h *testenv.Host)) {
	for _, link := range testenv.Links {
		t.Run(name+"/"+link, func(t *testing.T) {
			h := testenv.Loopback(t)
			h.Env = append(h.Env, "TCPVERBS_LOCAL="+link)
			test(t, h)
		})
	}
}

func requireMoved(t *testing.T, output string, least uint64) {
	t.Helper()
	total := testenv.Total(output)
	require.NotZero(t, total.SentMessages+total.ReceivedMessages, "no message went through tcpverbs:\n%s", output)
	require.GreaterOrEqual(t, total.SentBytes+total.ReceivedBytes, least, output)
}

// compile builds a program of testdata against the system's libibverbs.
func compile(t *testing.T, name string, flags ...string) string {
	t.Helper()
	return testenv.CompileC(t, filepath.Join("testdata", name), slices.Concat(flags, []string{"-pthread", "-libverbs"})...)
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func write(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o755))
	return path
}
