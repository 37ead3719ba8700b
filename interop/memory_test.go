package interop

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// mappingWays are the ways of unmap.c that make mapping calls themselves.
var mappingWays = strings.Fields(`munmap munmap_shared unseen unseen_then_mmap unseen_then_mremap unseen_then_shmat overlay overlay_shared
	overlay_by_mremap overlay_by_shmat mremap dontneed dontneed_with_hole remove shmdt shmdt_in_pieces brk`)

// unmapper is a command that ends with a build of unmap.c.
type unmapper []string

func (u unmapper) run(t *testing.T, args ...string) string {
	t.Parallel()
	h := testenv.Loopback(t)
	return h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, slices.Concat(u, args)...)).Finish()
}

// loses checks that the region goes in each way, and that the log names it once.
func (u unmapper) loses(t *testing.T, ways ...string) {
	for _, way := range ways {
		t.Run(way, func(t *testing.T) {
			out := u.run(t, way)
			named := regexp.MustCompile(`a request used the region of `+regexp.MustCompile(`key \w+`).FindString(out)+`, 1048576 bytes at`).FindAllString(out, -1)
			assert.Len(t, named, 1, out)
		})
	}
}

func (u unmapper) survivesFailures(t *testing.T) {
	t.Run("failing", func(t *testing.T) { assert.Empty(t, u.run(t, "failing")) })
	t.Run("halfway", func(t *testing.T) { u.run(t, "halfway") })
}

func TestMemoryThatLeavesItsRegion(t *testing.T) {
	program, container := compile(t, "unmap.c"), testenv.CompileC(t, "testdata/container.c")
	key := filepath.Join(t.TempDir(), "key")
	testenv.Loopback(t).Run(testenv.Built(t, "bin/tcpverbs"), "keygen", key)
	for place, u := range map[string]unmapper{
		"shm": {program}, "tcp": {"env", "TCPVERBS_LOCAL=tcp", program}, "container": {"env", "TCPVERBS_LOCAL=tcp", container, program},
		"key": {"env", "TCPVERBS_LOCAL=tcp", "TCPVERBS_KEY_FILE=" + key, program},
	} {
		t.Run(place, func(t *testing.T) {
			u.loses(t, mappingWays...)
			u.loses(t, "truncate", "mprotect", "free", "trim", "realloc")
			u.survivesFailures(t)
			t.Run("signals blocked", func(t *testing.T) { u.run(t, "truncate", "blocked") })
			t.Run("bystanders", func(t *testing.T) { assert.Empty(t, u.run(t, "bystanders")) })
			t.Run("racing", func(t *testing.T) { u.run(t, "racing") })
		})
	}
}

func TestMappingCallsByNumber(t *testing.T) {
	u := unmapper{compile(t, "unmap.c", "-DBY_NUMBER")}
	u.loses(t, mappingWays...)
	u.survivesFailures(t)
}

// tcmalloc has mapping calls of its own, which hide the front's if it is preloaded first, and have no version if it is linked.
func TestOtherAllocators(t *testing.T) {
	program := compile(t, "unmap.c")
	for _, name := range []string{"libtcmalloc_minimal.so.4", "libtcmalloc.so.4", "libjemalloc.so.2", "libmimalloc.so.2"} {
		t.Run(name, func(t *testing.T) {
			found, _ := filepath.Glob("/usr/lib/*/" + name)
			if len(found) == 0 {
				testenv.Skip(t, "%s is not installed", name)
			}
			eager := unmapper{"env", "MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0", "MIMALLOC_DECOMMIT_DELAY=0"}
			for how, command := range map[string]unmapper{
				"preloaded": {"sh", "-c", `LD_PRELOAD=$0:$LD_PRELOAD exec "$@"`, found[0], program},
				"linked":    {compile(t, "unmap.c", "-Wl,--no-as-needed", found[0])},
			} {
				t.Run(how, func(t *testing.T) {
					u := slices.Concat(eager, command)
					u.loses(t, "munmap", "overlay", "mremap", "purge")
					u.survivesFailures(t)
				})
			}
		})
	}
}

func TestWordsDoNotTear(t *testing.T) {
	program := compile(t, "words.c")
	onLoopback(t, "words", func(_ *testing.T, h *testenv.Host) { h.Start(h.Verbs(nil, program)).Finish() })
	h := testenv.Loopback(t) // the check cuts writes into pieces
	h.Start(h.Verbs([]string{"TCPVERBS_CHECK=1", "TCPVERBS_IGNORE=unfinished"}, program)).Finish()
}

func TestReceiverThatEndsAtOnceHasAcknowledged(t *testing.T) {
	program := compile(t, "ending.c")
	for _, way := range []string{"quick_exit", "execl", "execlp", "execle", "execv", "execvp", "execve", "execvpe", "fexecve", "execveat"} {
		onLoopback(t, way, func(t *testing.T, h *testenv.Host) {
			h.Start(h.Verbs(nil, program, way)).Finish()
		})
	}
}
