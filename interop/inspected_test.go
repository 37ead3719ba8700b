package interop

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// inspect runs a case of inspected.c to its end, and returns the exit status and the output.
func inspect(t *testing.T, env []string, args ...string) (int, string) {
	t.Helper()
	h := testenv.Loopback(t)
	p := h.Start(h.Verbs(env, args...))
	status := p.Wait()
	assert.Contains(t, p.Output(), "traffic is done")
	requireMoved(t, p.Output(), 1<<20)
	return status, p.Output()
}

func TestUnderAddressSanitizer(t *testing.T) {
	program := compile(t, "inspected.c", "-fsanitize=address")
	t.Run("correct", func(t *testing.T) {
		status, out := inspect(t, nil, program, "correct")
		assert.Zero(t, status, out)
	})
	for name, report := range map[string]string{
		"overflow": `heap-buffer-overflow \S+ in overflow`,
		"leak":     `4321 byte\(s\) leaked in 1 allocation`,
		"wild":     `SEGV \S+ in wild`,
	} {
		t.Run(name, func(t *testing.T) {
			status, out := inspect(t, nil, program, name)
			assert.Equal(t, 1, status)
			assert.Regexp(t, "SUMMARY: AddressSanitizer: "+report, out)
		})
	}
	t.Run("options from a script", func(t *testing.T) {
		status, out := inspect(t, nil, "env", "ASAN_OPTIONS=exitcode=66", program, "overflow")
		assert.Equal(t, 66, status, out)
	})
	t.Run("options from the user and the program", func(t *testing.T) {
		program := compile(t, "inspected.c", "-fsanitize=address", "-DOWN_OPTIONS")
		status, out := inspect(t, []string{"ASAN_OPTIONS=print_summary=0"}, program, "overflow")
		assert.Equal(t, 77, status, out)
		assert.NotContains(t, out, "SUMMARY")
	})
	// The program's mmap then has no version, and ASan's goes straight to libc's.
	t.Run("mapped over", func(t *testing.T) {
		unmapper{"env", "ASAN_OPTIONS=detect_leaks=0", compile(t, "unmap.c", "-fsanitize=address")}.loses(t, "overlay")
	})
	t.Run("preloaded", func(t *testing.T) {
		library := strings.TrimSpace(testenv.Loopback(t).Run("cc", "-print-file-name=libasan.so"))
		rpingBehind(t, "LD_PRELOAD="+library, "ASAN_OPTIONS=detect_leaks=0")
	})
	t.Run("linked statically", func(t *testing.T) {
		_, out := inspect(t, nil, compile(t, "inspected.c", "-fsanitize=address", "-static-libasan"), "wild")
		assert.Regexp(t, `SEGV \S+ in wild`, out)
	})
}

func TestUnderValgrind(t *testing.T) {
	testenv.Need(t, "valgrind")
	program := compile(t, "inspected.c", "-O0")
	for name, reports := range map[string][]string{
		"correct":       {"ERROR SUMMARY: 0 errors"},
		"overflow":      {"ERROR SUMMARY: 1 errors", `Invalid read of size 1\n.* overflow `},
		"uninitialised": {"ERROR SUMMARY: 1 errors", `uninitialised value\(s\)\n.* uninitialised `},
		"leak":          {"ERROR SUMMARY: 1 errors", "definitely lost: 4,321 bytes"},
		"wild":          {`default action of signal 11 .*\n.*\n.* wild `},
	} {
		t.Run(name, func(t *testing.T) {
			_, out := inspect(t, nil, "prlimit", "--core=0", "valgrind", "--leak-check=full", program, name)
			for _, report := range reports {
				assert.Regexp(t, report, out)
			}
		})
	}
}

func TestUnderGDB(t *testing.T) {
	testenv.Need(t, "gdb")
	program := compile(t, "inspected.c", "-O0")
	debug := func(name string) string {
		_, out := inspect(t, []string{"DEBUGINFOD_URLS=", "HOME=" + os.TempDir()},
			"gdb", "-nx", "-batch", "-ex", "run", "-ex", "backtrace", "--args", program, name)
		return out
	}
	out := debug("correct")
	assert.Contains(t, out, "exited normally")
	assert.NotContains(t, out, "received signal")

	out = debug("wild")
	assert.Equal(t, 1, strings.Count(out, "received signal"), out)
	assert.Regexp(t, `#0 .* wild `, out)
}
