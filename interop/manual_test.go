package interop

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// workspace returns a folder with what the manual's recipes speak of.
func workspace(t *testing.T, hosts []*testenv.Host) string {
	root, dir := testenv.Root(t), filepath.Join(t.TempDir(), "work")
	launcher, mpi := mpiLine(t, hosts)
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "bin"), 0o755))
	for name, text := range map[string]string{
		"bin/mpirun": "#!/bin/sh\nexec /usr/bin/'" + strings.Join(launcher[:len(launcher)-4], "' '") + `' "$@"`,
		"bin/tshark": "#!/bin/sh\nexec " + strings.Join(testenv.Unprivileged("/usr/bin/tshark"), " ") + ` "$@"`,
		"program":    "#!/bin/sh\n[ -z \"$OMPI_COMM_WORLD_SIZE\" ] || exec " + mpi + " short\nexec tcpverbs-perf send_lat -n 100",
		"server":     "#!/bin/sh\nexec " + python + " -c 'import socket; socket.create_server((\"\", 9000))'",
		"Makefile":   "check:\n\t./program",
		"go.mod":     "module outside\n\ngo 1.26.0\n",
		"main.go":    read(t, filepath.Join(root, "packaging/testdata/outside.go")),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755))
	}
	require.NoError(t, os.Symlink(root, filepath.Join(dir, "../tcpverbs")))
	require.NoError(t, os.Symlink(filepath.Join(root, "contrib"), filepath.Join(dir, "contrib")))
	hosts[0].Run("text2pcap", os.DevNull, filepath.Join(dir, "capture.pcapng"))
	return dir
}

// TestTheManualsRecipes runs each line of each sh block. One that serves runs on 10.0.0.1 until the next does, or its block ends.
func TestTheManualsRecipes(t *testing.T) {
	testenv.Need(t, "text2pcap", "tshark", "rping")
	hosts := testenv.NewNetwork(t, 2, testenv.Options{Links: 2}).Hosts
	pages, _ := filepath.Glob("../docs/*.md")
	for i, h := range hosts {
		h.RunInput(strings.ReplaceAll("addr flush eth0\naddr flush eth1\naddr add 10.0.0.N/24 dev eth0\naddr add 10.0.1.N/24 dev eth1\n", "N", strconv.Itoa(i+1)), "ip", "-batch", "-")
		h.Name = string(rune('a' + i))
		h.Run("hostname", h.Name)
	}
	hosts[0].RunInput("127.0.0.1 localhost\n10.0.0.1 a\n10.0.0.2 b\n", "tee", "/etc/hosts") // the network's own, bound there
	dir := workspace(t, hosts)
	modules := strings.TrimSpace(hosts[0].Run("go", "env", "GOMODCACHE"))
	env := []string{"PATH=" + dir + "/bin:" + testenv.Built(t, "bin") + ":" + os.Getenv("PATH"), "GOPROXY=file://" + modules + "/cache/download", "GOSUMDB=off", "GOFLAGS=-mod=mod"}
	watched := duo{server: "ibv_rc_pingpong -p 19000", port: 19000}.serve(t, hosts[0])
	typed := strings.NewReplacer("\\\n", "", "4242", strconv.Itoa(watched.Pid()), "-D 5", "-D 0.2")
	serves := regexp.MustCompile(`# on 10\.0\.0\.1|--listen|rping -s|--watch|-- ib_\w+$`)

	for _, page := range append(pages, "../README.md") {
		for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)\n```").FindAllStringSubmatch(read(t, page), -1) {
			var server *testenv.Process
			stop := func() {
				if server != nil {
					server.Kill()
				}
			}
			for line := range strings.SplitSeq(typed.Replace(block[1]), "\n") {
				h, serving := hosts[0], serves.MatchString(line)
				switch {
				case strings.HasPrefix(line, "make "): // the tests are running under one
					continue
				case serving:
					stop()
					line = "exec " + line
				case strings.Contains(line, " 10.0.0.1"):
					h = hosts[1]
				}
				before, cmd := len(hosts[0].Listening()), h.Command("sh", "-c", line)
				cmd.Dir, cmd.Env = dir, append(cmd.Env, env...)
				if !serving {
					assert.NotRegexp(t, "_ERR|Lua Error", h.Start(cmd).Finish(), line)
					continue
				}
				server = h.Start(cmd)
				testenv.Eventually(t, line, func() bool {
					require.False(t, server.Exited(), line)
					return len(hosts[0].Listening()) > before || strings.Contains(server.Output(), "pid ")
				})
				if strings.Contains(line, "doctor") {
					server.WaitOutput("Answering")
				}
			}
			stop()
		}
	}
}
