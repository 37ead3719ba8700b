package interop

import (
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// script runs a line of bash, in which our commands are on the path and $KEY names a key file.
func script(t *testing.T, h *testenv.Host, key, line string) *testenv.Process {
	bin := strings.TrimSuffix(testenv.Built(t, "bin/tcpverbs"), "/tcpverbs")
	return h.Start(h.Command("bash", "-c", `PATH=$1:$PATH KEY=$2; cd "$3"; `+line, "bash", bin, key, t.TempDir()))
}

func TestKeyMistakesOpenNoDevice(t *testing.T) {
	testenv.Need(t, "ibv_devinfo")
	h, key := testenv.Loopback(t), keygen(t)
	for line, want := range map[string]string{
		`TCPVERBS_KEY_FILE=$KEY tcpverbs run --key-file "" ibv_devinfo`: "leave the setting out",
		`TCPVERBS_KEY_FILE= tcpverbs-perf send_lat`:                     "leave the setting out",
		`tcpverbs run env TCPVERBS_KEY_FILE= ibv_devinfo`:               "leave the setting out",
		`tcpverbs run env tcpverbs_key_file=$KEY ibv_devinfo`:           "did you mean TCPVERBS_KEY_FILE?",
		`TCP_VERBS_KEY_FILE=$KEY tcpverbs env`:                          "did you mean TCPVERBS_KEY_FILE?",
		`tcpverbs run --Key-File $KEY ibv_devinfo`:                      "unknown flag",
		`tcpverbs run --key-file <(false) ibv_devinfo`:                  "the pipe gave nothing",
	} {
		p := script(t, h, key, line)
		assert.NotZero(t, p.Wait(), line)
		assert.Contains(t, p.Output(), want, line)
	}
}

func TestAKeyIsNeverPrinted(t *testing.T) {
	testenv.Need(t, "ibv_devinfo")
	h, key := testenv.Loopback(t), keygen(t)
	whole := strings.TrimSpace(read(t, key))
	_, digits, _ := strings.Cut(whole, ":")
	for _, line := range []string{
		"tcpverbs @", "tcpverbs help @", "tcpverbs keygen @", "tcpverbs run @", "tcpverbs run --@", "tcpverbs run --rate @ true",
		"tcpverbs env --key-file @", "tcpverbs env --format @", "tcpverbs stat @", "tcpverbs stat -n @", "tcpverbs doctor @",
		"TCPVERBS_KEY_FILE=@ tcpverbs doctor", "tcpverbs-perf send_lat @", "tcpverbs-perf send_lat -s @", "tcpverbs-perf serve @",
		"tcpverbs run env TCPVERBS_KEY_FILE=@ ibv_devinfo", "tcpverbs run env TCPVERBS_ADDR=@ ibv_devinfo",
	} {
		for _, form := range []string{whole, digits} {
			p := script(t, h, key, strings.ReplaceAll(line, "@", form))
			assert.NotZero(t, p.Wait(), line)
			assert.NotContains(t, p.Output(), digits[:8], line)
		}
	}
}

func TestKeyInAPipeReachesEveryProcess(t *testing.T) {
	testenv.Need(t, "rping", python)
	h, key := testenv.Loopback(t), keygen(t)
	server := duo{server: "rping -s -P", env: []string{"TCPVERBS_KEY_FILE=" + key}}.serve(t, h)
	const twice = `import subprocess; [subprocess.run("rping -c -C 1 -a 127.0.0.1".split(), check=True, close_fds=True) for _ in range(2)]`
	assert.NotContains(t, script(t, h, key, `tcpverbs run --key-file <(cat $KEY) `+python+` -c '`+twice+`'`).Finish(), "chmod")
	script(t, h, key, `cat $KEY | tcpverbs run env TCPVERBS_KEY_FILE=/dev/stdin rping -c -C 1 -a 127.0.0.1`).Finish()
	server.Kill()
	script(t, h, key, `tcpverbs-perf send_lat -n 10 --key-file <(cat $KEY)`).Finish()
}

// tap relays one connection to an address. heard waits for its end, and returns what passed.
func tap(t *testing.T, to string) (port string, heard func() string) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	var there, back strings.Builder
	var wg sync.WaitGroup
	wg.Go(func() {
		client, server := must(l.Accept()), must(net.Dial("tcp", to))
		relay := func(dst, src net.Conn, record io.Writer) {
			_, _ = io.Copy(dst, io.TeeReader(src, record))
			_ = dst.Close()
		}
		wg.Go(func() { relay(client, server, &back) })
		relay(server, client, &there)
	})
	_, port, _ = net.SplitHostPort(l.Addr().String())
	return port, func() string {
		wg.Wait()
		return there.String() + back.String()
	}
}

func TestPerfControlConnectionUsesTheKey(t *testing.T) {
	h, key := testenv.Loopback(t), "--key-file="+keygen(t)
	serve := func(flags ...string) string {
		out := command(t, h, "tcpverbs-perf", append([]string{"serve", "-p", "0"}, flags...)...).WaitOutput("\n")
		return strings.TrimSpace(strings.TrimPrefix(out, "Serving at "))
	}
	keyed, plain := serve(key), serve()
	for _, c := range []struct {
		server, flag, refusal string
	}{
		{keyed, "--json", "the client has none"},
		{keyed, "--key-file=" + keygen(t), "different keys"},
		{plain, key, "the server has none"},
		{keyed, key, ""},
		{plain, "--json", ""},
	} {
		port, heard := tap(t, c.server)
		client := command(t, h, "tcpverbs-perf", "write_bw", "-n", "20", "-s", "1K", "--baseline", c.flag, "-p", port, "127.0.0.1")
		require.Equal(t, c.refusal != "", client.Wait() != 0)
		assert.Contains(t, client.Output(), c.refusal)
		assert.Equal(t, c.flag == "--json", strings.Contains(heard(), `"rkey"`), "only an end with no key speaks in clear")
	}
}
