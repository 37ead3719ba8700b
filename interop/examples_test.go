package interop

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
)

func TestFileCopyExample(t *testing.T) {
	program := buildGo(t, "../examples/filecopy")
	a, b := testenv.TwoHosts(t)
	for _, size := range []int{0, 1 << 20, 20<<20 + 7} {
		contents, path := string(pair.Fill(make([]byte, size), 1)), filepath.Join(t.TempDir(), "copy")
		receiver := a.Start(a.Command(program, "receive", ":9000", path))
		receiver.WaitOutput("waiting at")
		b.Run(program, "send", a.Addr.String()+":9000", write(t, "original", contents))
		receiver.Finish()
		assert.True(t, contents == read(t, path), "%d bytes", size)
	}
}

func TestKeyValueExample(t *testing.T) {
	const latencies = `GET by send and reply: median \d.*s\nGET by one-sided read: median \d.*s\n`
	program := buildGo(t, "../examples/kv")
	a, b := testenv.TwoHosts(t)
	a.Start(a.Command(program, "serve", ":9000")).WaitOutput("serving at")
	assert.Regexp(t, latencies, b.Run(program, "measure", a.Addr.String()+":9000"))
	assert.Regexp(t, latencies, b.Run(program))
}
