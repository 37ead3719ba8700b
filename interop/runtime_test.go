package interop

import (
	"debug/elf"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// This file names what the engine assumes of the Go runtime's insides. Other tests hold it to these:
//   - It unblocks only SIGCHLD, SIGPROF and SIGRTMIN, and only as it takes a thread: TestSignalsAndThreads/pending.
//   - It starts package netpoll before os, and its poller at the first timer: TestDescriptorsAreTheProgramsOwn/low_numbers.
//   - It starts within the memory and the threads that launch.c checks for: TestLimitsNeverEndTheProcess.
//   - It reads only the variables that launch.c withholds: TestGoVariablesAreTheProgramsOwn.

func TestWhatTheEngineAssumesOfGosRuntime(t *testing.T) {
	testenv.Need(t, "gdb")
	engine := must(elf.Open(testenv.Built(t, "lib/tcpverbs/libtcpverbs-engine.so")))
	defer engine.Close()
	var all, wrappers []string
	for _, symbol := range must(engine.Symbols()) {
		all = append(all, symbol.Name)
		if regexp.MustCompile(`^__wrap_\w+$`).MatchString(symbol.Name) {
			wrappers = append(wrappers, symbol.Name)
		}
	}
	require.NotEmpty(t, wrappers)
	never := map[string]string{
		"x_cgo_getstackbound": "no call goes round the wrapper, as one from the function's own file would",
		"runtime.signalM":     "with asyncpreemptoff=1, the runtime sends no signal",
	}
	require.Subset(t, all, []string{"runtime.godebugDefault", "runtime.sysmon", "runtime.gcStart"}, "-X ignores a name that has gone")

	script := "set breakpoint pending on\nset debuginfod enabled off\nset print thread-events off\nset language c\nbreak tv_launch\nrun\ndelete\n"
	count := func(name string) {
		require.Contains(t, all, name)
		script += fmt.Sprintf("dprintf *'%s',\"reached %[1]s\\n\"\nenable count 2 $bpnum\n", name)
	}
	for _, name := range append(wrappers, "runtime.gcStart") {
		count(name)
	}
	for name := range never {
		count(name)
	}
	script += `tbreak *'runtime.sysmon'
continue
python print("slack", open("/proc/%d/timerslack_ns" % gdb.selected_thread().ptid[1]).read())
continue
`
	h := testenv.Loopback(t)
	out := h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, "gdb", "-q", "-nx", "-batch", "-x", write(t, "script", script), "--args", compile(t, "runtime.c"))).Finish()
	require.Contains(t, out, "exited normally")
	reached := func(name string) int { return strings.Count(out, "reached "+name+"\n") }
	for _, name := range wrappers {
		assert.NotZero(t, reached(name), "--wrap must bring the runtime's calls to %s", name)
	}
	assert.NotZero(t, reached("runtime.gcStart"), "the program must provoke a collection")
	for name, assumption := range never {
		assert.Zero(t, reached(name), assumption)
	}
	assert.Equal(t, 1, reached("__wrap_pthread_key_create"), "the runtime has one key")
	assert.Equal(t, 4_000_000, number(t, `slack (\d+)`, out), "the runtime's second thread is its monitor")
	masks := regexp.MustCompile(`SigBlk:\s+(\w+)`).FindAllStringSubmatch(out, -1)
	require.NotEmpty(t, masks)
	for _, mask := range masks {
		const glibcs = 1<<(32-1) | 1<<(33-1)
		const others = 1<<(unix.SIGKILL-1) | 1<<(unix.SIGSTOP-1) | 1<<(unix.SIGBUS-1) | 1<<(unix.SIGSEGV-1) | 1<<(unix.SIGTRAP-1) // the last by gdb
		assert.Zero(t, ^must(strconv.ParseUint(mask[1], 16, 64))&^(glibcs|others), "the runtime's threads leave the program's signals blocked")
	}
}

func TestEngineIsBuiltWithTheGoThatItKnows(t *testing.T) {
	for version, want := range map[string]bool{"go1.26.1": false, "go1.27.0": true, "go1.27rc1": true} {
		newer := write(t, "go", "#!/bin/sh\necho "+version+"\n")
		plan := testenv.Run(t, exec.Command("make", "-nC", testenv.Root(t), "libs", "GO="+newer))
		assert.Equal(t, want, strings.Contains(plan, "GOTOOLCHAIN=go1.26."), version)
	}
}

// Where the compiler marks objects by default, libc's start files are marked too. Here they may not be, so they are left out.
func TestFrontClaimsNoShadowStack(t *testing.T) {
	t.Parallel()
	flag := map[string]string{"amd64": "-fcf-protection=full", "arm64": "-mbranch-protection=standard"}[runtime.GOARCH]
	build := t.TempDir()
	testenv.Run(t, exec.Command("make", "-C", testenv.Root(t), "front", "BUILD="+build, "CFLAGS="+flag))
	objects, whole := must(filepath.Glob(build+"/obj/front/*.o")), filepath.Join(build, "whole.o")
	testenv.Run(t, exec.Command("ld", append([]string{"-r", "-o", whole}, objects...)...))
	const claim = "SHSTK|IBT|GCS|BTI"
	assert.Regexp(t, claim, testenv.Run(t, exec.Command("readelf", "-n", objects[0])))
	assert.NotRegexp(t, claim, testenv.Run(t, exec.Command("readelf", "-n", whole)))
}
