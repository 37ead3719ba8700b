package secure

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// recordOverhead is a header, a content type and a tag.
const recordOverhead = recordHeader + 1 + 16

func tcpPair(t testing.TB) (dialled, accepted net.Conn) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	dialled, err = net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	accepted, err = l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = dialled.Close(), accepted.Close() })
	return dialled, accepted
}

func shake(t testing.TB, clientKey, serverKey *Key) (client, server *Stream, clientErr, serverErr error) {
	t.Helper()
	a, b := tcpPair(t)
	done := make(chan struct{})
	go func() {
		defer close(done)
		server, serverErr = serverKey.Server(b)
	}()
	client, clientErr = clientKey.Client(a)
	<-done
	return client, server, clientErr, serverErr
}

func attached(t testing.TB) (client, server *Stream) {
	t.Helper()
	k := generate(t)
	client, server, clientErr, serverErr := shake(t, k, k)
	require.NoError(t, clientErr)
	require.NoError(t, serverErr)
	return client, server
}

func detached(t testing.TB) (client, server *Stream) {
	t.Helper()
	client, server = attached(t)
	client.Detach()
	server.Detach()
	return client, server
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b)
	return b
}

// openAll feeds cipher in pieces of one size, and opens into a buffer of another.
func openAll(s *Stream, cipher []byte, feedSize, openSize int) (plain []byte, err error) {
	buf := make([]byte, openSize)
	for piece := range slices.Chunk(cipher, feedSize) {
		s.Feed(piece)
		for n := -1; n != 0; plain = append(plain, buf[:n]...) {
			if n, err = s.Open(buf); err != nil {
				return plain, err
			}
		}
	}
	return plain, nil
}

func TestWrongKeyIsNamedAtBothEnds(t *testing.T) {
	_, _, clientErr, serverErr := shake(t, generate(t), generate(t))
	require.ErrorIs(t, clientErr, ErrWrongKey)
	require.ErrorIs(t, serverErr, ErrWrongKey)
}

func TestServerChecksItsClient(t *testing.T) {
	k, other := generate(t), generate(t).config.Certificates[0]
	copied := tls.Certificate{Certificate: k.config.Certificates[0].Certificate, PrivateKey: other.PrivateKey}
	for name, config := range map[string]*tls.Config{
		"no certificate":            {},
		"another identity":          {Certificates: []tls.Certificate{other}},
		"our certificate, not ours": {Certificates: []tls.Certificate{copied}},
		"our identity, but TLS 1.2": {Certificates: k.config.Certificates, MaxVersion: tls.VersionTLS12},
	} {
		a, b := tcpPair(t)
		config.InsecureSkipVerify = true
		go func() { _ = tls.Client(a, config).Handshake() }()
		_, err := k.Server(b)
		require.Error(t, err, name)
	}
}

func TestHandshakeIsBounded(t *testing.T) {
	a, b := tcpPair(t)
	_, err := a.Write([]byte{22, 3, 1, 0x40, 0}) // the header of a full handshake record
	require.NoError(t, err)
	_, err = generate(t).Server(b)
	require.ErrorIs(t, err, errLongHandshake)
}

func TestAnyCutOfTheStream(t *testing.T) {
	client, server := detached(t)
	for _, sizes := range [][]int{{}, {0}, {1}, {16, 64}, {16, 0, 3 * maxRecord, 8}, {maxRecord, maxRecord}, {maxRecord + 1, 5, 40000}} {
		var pieces [][]byte
		for _, size := range sizes {
			pieces = append(pieces, random(size))
		}
		want := slices.Concat(pieces...)
		for _, feedSize := range []int{1, 3, 4099, 1 << 20} {
			for _, openSize := range []int{1, 80, maxRecord, 1 << 16} {
				cipher, err := client.Seal([]byte("kept"), pieces)
				require.NoError(t, err)
				cipher, kept := bytes.CutPrefix(cipher, []byte("kept"))
				require.True(t, kept)
				records := (len(want) + maxRecord - 1) / maxRecord
				require.Len(t, cipher, len(want)+records*recordOverhead, "records must be full")

				got, err := openAll(server, cipher, feedSize, openSize)
				require.NoError(t, err)
				require.True(t, bytes.Equal(want, got), "pieces %v, fed by %d, opened by %d", sizes, feedSize, openSize)
			}
		}
	}
}

func TestDetachKeepsWhatWasRead(t *testing.T) {
	client, server := attached(t)
	_, err := client.Write([]byte("greeting frame"))
	require.NoError(t, err)
	_, err = io.ReadFull(server, make([]byte, len("greeting ")))
	require.NoError(t, err)
	server.Detach()
	buf := make([]byte, 64)
	n, err := server.Open(buf)
	require.NoError(t, err)
	assert.Equal(t, "frame", string(buf[:n]))
}

func TestAlteredRecordGivesNoText(t *testing.T) {
	client, server := detached(t)
	plain := random(2 * maxRecord)
	cipher, err := client.Seal(nil, [][]byte{plain})
	require.NoError(t, err)
	cipher[len(cipher)-100] ^= 1

	server.Feed(cipher)
	buf := make([]byte, len(plain))
	n, err := server.Open(buf)
	require.NoError(t, err)
	assert.Equal(t, plain[:maxRecord], buf[:n])
	n, err = server.Open(buf[n:])
	require.Error(t, err)
	assert.Zero(t, n)
	assert.Equal(t, make([]byte, maxRecord), buf[maxRecord:])
}

func TestReplayedRecordIsRefused(t *testing.T) {
	client, server := detached(t)
	cipher, err := client.Seal(nil, [][]byte{[]byte("once")})
	require.NoError(t, err)
	got, err := openAll(server, slices.Concat(cipher, cipher), 1000, 1000)
	require.Error(t, err)
	assert.Equal(t, "once", string(got))
}

func roundTrip(t testing.TB, size int) func() {
	client, server := detached(t)
	plain, buf := [][]byte{random(16), random(size)}, make([]byte, size+17)
	var cipher []byte
	return func() {
		cipher, _ = client.Seal(cipher[:0], plain)
		server.Feed(cipher)
		if n, err := server.Open(buf); err != nil || n != size+16 {
			t.Fatalf("opened %d bytes: %v", n, err)
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for name, size := range map[string]int{"64B": 64, "256KiB": 256 << 10} {
		b.Run(name, func(b *testing.B) {
			run := roundTrip(b, size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			for b.Loop() {
				run()
			}
		})
	}
}
