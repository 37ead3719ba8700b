package provider_test

import (
	"net/netip"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func newKey(t *testing.T) []provider.Option {
	path := filepath.Join(t.TempDir(), "key")
	require.NoError(t, must(secure.Generate()).Write(path))
	return []provider.Option{provider.WithKeyFile(path)}
}

func TestEveryTransportWithAKey(t *testing.T) {
	keyed := pair.Config{Options: newKey(t), Size: 8 << 20}
	onPairs(t, keyed, func(t *testing.T, a, b *pair.End) {
		for i, size := range sizes {
			pair.Fill(a.Buf[:size], byte(i))
			a.Do(a.Request(verbs.OpWrite, b, size))
			requireSame(t, a.Buf[:size], b.Buf[:size])
			pair.Fill(b.Buf[:size], byte(i+100))
			a.Do(a.Request(verbs.OpRead, b, size))
			requireSame(t, b.Buf[:size], a.Buf[:size])
		}
		wr := a.Request(verbs.OpWrite, b, 8)
		wr.RKey++
		failsWith(t, a, wr, verbs.RemAccessErr)
	})
	l, _, b := listening(t, keyed)
	meet(t, l, b.PD, provider.ConnAttr{}, provider.ConnAttr{})
	for _, keyed.Type = range []verbs.QPType{verbs.UC, verbs.UD} {
		a, b := pair.New(t, keyed)
		exchange(t, a, b, 1)
		exchange(t, b, a, 2)
		if keyed.Type == verbs.UD {
			assert.ErrorIs(t, a.QP.AttachMcast(verbs.GIDOf(netip.MustParseAddr("239.9.9.9"))), provider.ErrUnsupported)
		}
	}
}

func TestKeysThatDisagree(t *testing.T) {
	for want, keys := range map[string][2][]provider.Option{
		"the peer's key differs": {newKey(t), newKey(t)},
		"the peer has no key":    {newKey(t), nil},
		"the peer demands a key": {nil, newKey(t)},
	} {
		t.Run(want, func(t *testing.T) {
			a := pair.Open(t, pair.Config{Options: keys[0]})
			b := pair.Open(t, pair.Config{Options: keys[1], Ports: a.Config.Ports})
			pair.Connect(a, b)
			pair.Fill(a.Buf, 1)
			failsWith(t, a, a.Request(verbs.OpWrite, b, 100), verbs.RetryExcErr)
			assert.ErrorContains(t, a.QP.Err(), want)
			requireZero(t, b.Buf)

			_, err := a.PD.Dial(t.Context(), must(b.PD.Listen(t.Context(), "127.0.0.1:0")).Addr().String(), provider.ConnAttr{})
			assert.ErrorContains(t, err, want)
			assert.ErrorIs(t, err, syscall.EACCES)
		})
	}
}
