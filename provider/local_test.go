package provider_test

import (
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func withLocal(link string) []provider.Option { return []provider.Option{provider.WithLocal(link)} }

func TestEveryTransportNamesItsLink(t *testing.T) {
	for _, kind := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
		a, b := pair.New(t, pair.Config{Type: kind})
		assert.Empty(t, a.QP.Stats().Link)
		exchange(t, a, b, 1)
		exchange(t, b, a, 2)
		for _, e := range []*pair.End{a, b} {
			assert.EqualValues(t, os.Getenv("TCPVERBS_LOCAL"), e.QP.Stats().Link)
		}
	}
}

func TestARateMovesAQPToTCP(t *testing.T) {
	a, b := pair.New(t, pair.Config{Options: withLocal("auto")})
	exchange(t, a, b, 1)
	require.Equal(t, verbs.LinkSharedMemory, a.QP.Stats().Link)
	require.NoError(t, b.QP.SetRate(1e9))
	exchange(t, a, b, 2)
	assert.Equal(t, verbs.LinkTCP, a.QP.Stats().Link)
}

func TestOnlyAConnectionThatLivesIsSaidToStayOnTCP(t *testing.T) {
	var out testenv.Buffer
	c := pair.Config{Ports: testenv.Ports(t), Options: append(withLocal("shm"), provider.WithLogger(slog.New(slog.NewJSONHandler(&out, nil))))}
	b := pair.Open(t, c)
	for i := range 400 {
		a := pair.Open(t, c)
		peer := b.Sibling(provider.QPInitAttr{SendCQ: b.SendCQ, RecvCQ: b.RecvCQ})
		pair.Connect(a, peer)
		a.Post(a.Request(verbs.OpWrite, peer, 8))
		for start := time.Now(); time.Since(start) < time.Duration(i)*time.Microsecond; { // each stage of the dial in turn
			runtime.Gosched()
		}
		require.NoError(t, a.Device.Close())
	}
	require.NotContains(t, out.String(), "stays on TCP")

	a, plain := pair.Open(t, c), pair.Open(t, pair.Config{Ports: c.Ports, Options: withLocal("tcp")})
	pair.Connect(a, plain)
	exchange(t, a, plain, 1)
	assert.Contains(t, out.String(), "stays on TCP")
}

// sharedKiB returns the pages of the process's memfds that it has touched.
func sharedKiB(t *testing.T) int {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	return must(strconv.Atoi(string(regexp.MustCompile(`RssShmem:\s*(\d+)`).FindSubmatch(status)[1])))
}

// More links than a pass looks at, each of which has been all round its ring.
func TestIdleLinksGiveTheirMemoryBack(t *testing.T) {
	const links, size, each = 100, 30_000, 10
	before := sharedKiB(t)
	a, b := pair.New(t, pair.Config{Options: withLocal("shm")})
	var ends [][2]*pair.End
	for range links {
		from, to := a.Sibling(provider.QPInitAttr{SendCQ: a.SendCQ, RecvCQ: a.RecvCQ}), b.Sibling(provider.QPInitAttr{SendCQ: b.SendCQ, RecvCQ: b.RecvCQ})
		pair.Connect(from, to)
		ends = append(ends, [2]*pair.End{from, to})
	}
	for range each {
		for _, e := range ends {
			e[0].Post(e[0].Request(verbs.OpWrite, e[1], size))
		}
		for range links {
			a.Sent(verbs.Success)
		}
	}
	// Both ends map each page, so it counts twice.
	testenv.Eventually(t, "the memory to go", func() bool { return sharedKiB(t)-before <= links*2*4*page>>10 })
	for i, e := range ends {
		exchange(t, e[0], e[1], byte(i))
	}
}
