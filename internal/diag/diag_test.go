package diag

import (
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLevels(t *testing.T) {
	for level, want := range map[Level]string{Error: "e", Warn: "ew", Info: "ewi", Debug: "ewid"} {
		var out strings.Builder
		l := NewTo(&out, level)
		l.Errorf("e")
		l.Warnf("w")
		l.Infof("i")
		l.Debugf("d")
		assert.Equal(t, want, strings.NewReplacer("tcpverbs: ", "", "\n", "").Replace(out.String()), level)
	}
	var none *Logger
	assert.False(t, none.Enabled(Error))
	assert.NotPanics(t, func() { none.Errorf("e") })
}

func TestTextStaysOnOneLine(t *testing.T) {
	var out strings.Builder
	l := NewTo(&out, Warn)
	l.Warnf("peer said %s", "a\ntcpverbs: b\x1b[2J\xff\u202e \"é\"")
	assert.Equal(t, `tcpverbs: peer said a\ntcpverbs: b\x1b[2J\xff\u202e "é"`+"\n", out.String())

	out.Reset()
	l.Warnf("x%s", strings.Repeat("é", 1<<16))
	assert.Less(t, out.Len(), 4096)
	assert.True(t, utf8.ValidString(out.String()))
}

func TestRateLimit(t *testing.T) {
	var out strings.Builder
	now := time.Now()
	l := NewTo(&out, Info)
	l.now = func() time.Time { return now }
	for range 100 {
		l.Warnf("again")
		l.Infof("routine")
	}
	assert.Equal(t, burst, strings.Count(out.String(), "again"))
	assert.Equal(t, 100, strings.Count(out.String(), "routine"))
	assert.Equal(t, 1, strings.Count(out.String(), "further messages are limited"))

	out.Reset()
	l.Errorf("fatal")
	now = now.Add(refill)
	l.Warnf("later")
	l.Warnf("too soon")
	assert.Equal(t, "tcpverbs: fatal\ntcpverbs: later (80 earlier messages not shown)\n", out.String())
}

func TestClosedPipeRaisesNoSignal(t *testing.T) {
	if os.Getenv("DIAG_CHILD") != "" {
		signals := make(chan os.Signal, 2)
		signal.Notify(signals, syscall.SIGPIPE, syscall.SIGTERM)
		New(Error).Errorf("into the void")
		// Pending signals are handed over lowest first, so SIGPIPE would lead.
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
		require.Equal(t, syscall.SIGTERM, <-signals)
		return
	}
	r, w, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, r.Close())
	defer w.Close()
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env, child.Stderr = append(os.Environ(), "DIAG_CHILD=1"), w
	out, err := child.Output()
	require.NoError(t, err, "%s", out)
}
