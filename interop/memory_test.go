package interop

import (
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMemoryThatLeavesItsRegion(t *testing.T) {
	program, container := compile(t, "unmap.c"), testenv.CompileC(t, "testdata/container.c")
	key := filepath.Join(t.TempDir(), "key")
	testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs"), "keygen", key)
	for place, wrapper := range map[string][]string{
		"shm": nil, "tcp": {"env", "TCPVERBS_LOCAL=tcp"}, "container": {"env", "TCPVERBS_LOCAL=tcp", container},
		"key": {"env", "TCPVERBS_LOCAL=tcp", "TCPVERBS_KEY_FILE=" + key},
	} {
		run := func(t *testing.T, args ...string) string {
			t.Parallel()
			h := testenv.Loopback(t)
			return h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, slices.Concat(wrapper, []string{program}, args)...)).Finish()
		}
		for _, way := range []string{
			"munmap", "unseen", "overlay", "mremap", "dontneed", "munmap_shared", "remove", "truncate", "mprotect", "free", "trim", "realloc", "shmdt",
		} {
			t.Run(place+"/"+way, func(t *testing.T) {
				out := run(t, way)
				named := regexp.MustCompile(`a request used the region of `+regexp.MustCompile(`key \w+`).FindString(out)+`, 1048576 bytes at`).FindAllString(out, -1)
				assert.Len(t, named, 1, out)
			})
		}
		t.Run(place+"/signals blocked", func(t *testing.T) { run(t, "truncate", "blocked") })
		t.Run(place+"/bystanders", func(t *testing.T) { assert.Empty(t, run(t, "bystanders")) })
		t.Run(place+"/racing", func(t *testing.T) { run(t, "racing") })
	}
}

func TestWordsDoNotTear(t *testing.T) {
	program := compile(t, "words.c")
	onLoopback(t, "words", func(_ *testing.T, h *testenv.Host) { h.Start(h.Verbs(nil, program)).Finish() })
}

func TestReceiverThatEndsAtOnceHasAcknowledged(t *testing.T) {
	program := compile(t, "ending.c")
	for _, way := range []string{"quick_exit", "execl", "execlp", "execle", "execv", "execvp", "execve", "execvpe", "fexecve", "execveat"} {
		onLoopback(t, way, func(t *testing.T, h *testenv.Host) {
			h.Start(h.Verbs(nil, program, way)).Finish()
		})
	}
}
