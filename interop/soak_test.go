package interop

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

var soakTime = flag.Duration("soak", 3*time.Second, "how long each soak runs")

// footprint returns a process's descriptors, and its memory of its own in KiB.
func footprint(t *testing.T, p *testenv.Process) (descriptors, memory int) {
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.Pid()))
	require.NoError(t, err)
	memory, err = strconv.Atoi(regexp.MustCompile(`RssAnon:\s*(\d+)`).FindStringSubmatch(read(t, fmt.Sprintf("/proc/%d/status", p.Pid())))[1])
	require.NoError(t, err)
	return len(open), memory
}

// TestSoak mixes the faults at random. "make soak" runs it for longer.
func TestSoak(t *testing.T) {
	onEngines(t, func(t *testing.T, j *job, io string) {
		host := func(end int) *testenv.Host { return []*testenv.Host{j.a, j.b}[end] }
		soak(t, j, func(end int) { reset(host(end)) }, func(end int, match string) { drop(host(end), match) }, io)
	})
}

func TestSoakInSharedMemory(t *testing.T) {
	j := newLocalJob(t)
	total := soak(t, j, func(end int) { cutLinks(t, j.ends[end]) }, func(int, string) {})
	// A connection stays on TCP if a cut strikes while its memory is being handed over.
	assert.Greater(t, total.SharedLinks, total.TCPLinks)
}

func soak(t *testing.T, j *job, cut func(end int), lose func(end int, match string), env ...string) testenv.Summary {
	t.Parallel()
	j.start(1<<20, env...)
	resets, start := 0, time.Now()
	var descriptors, memory [2]int // halfway, and at the end
	for half := range 2 {
		for time.Since(start) < *soakTime*time.Duration(half+1)/2 {
			end, pause := rand.N(2), rand.N(300*time.Millisecond)
			switch n := rand.N(20); {
			case n < 3:
				lose(end, []string{everything, "numgen random mod 100 < 1", "numgen random mod 100 < 5"}[n])
				time.Sleep(pause)
				cut(end)
				lose(end, "")
			case n == 3:
				p := j.ends[rand.N(2)]
				p.Signal(syscall.SIGSTOP)
				time.Sleep(pause)
				p.Signal(syscall.SIGCONT)
			case n == 4:
				j.progress()
			default:
				cut(end)
				resets++
				time.Sleep(pause / 3)
			}
		}
		j.progress()
		descriptors[half], memory[half] = footprint(t, j.ends[0])
	}
	total := j.finish()
	t.Logf("%d resets of every connection, %d resumptions, %d messages, %d MB; descriptors %v, KiB %v",
		resets, total.Reconnects, total.SentMessages, total.SentBytes/1e6, descriptors, memory)
	assert.LessOrEqual(t, descriptors[1], descriptors[0]+4*trafficQPs) // dials may be under way
	if *soakTime >= time.Minute {                                      // before that it is still warming up
		assert.LessOrEqual(t, memory[1], memory[0]*3/2)
	}
	assert.NotZero(t, total.Reconnects)
	return total
}
