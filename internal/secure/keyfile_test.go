package secure

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	sampleDigits = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
	sampleKey    = "tcpverbs-key-v1:" + sampleDigits
)

func generate(t testing.TB) *Key {
	t.Helper()
	k, err := Generate()
	require.NoError(t, err)
	return k
}

func load(t *testing.T, text string) (*Key, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return Load(path)
}

func inUTF16(order binary.AppendByteOrder, text string) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		b = order.AppendUint16(b, unit)
	}
	return string(b)
}

func TestWriteAndLoad(t *testing.T) {
	path, k := filepath.Join(t.TempDir(), "key"), generate(t)
	require.NoError(t, k.Write(path))
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
	assert.False(t, Exposed(path))

	require.ErrorIs(t, generate(t).Write(path), os.ErrExist)
	loaded, err := Load(path)
	require.NoError(t, err)
	assert.Equal(t, k.secret, loaded.secret)

	require.NoError(t, os.Chmod(path, 0o644))
	assert.True(t, Exposed(path))
}

// Keys already in use must keep their identity. The public key comes from
// `openssl kdf` and `openssl pkey`.
func TestIdentityIsStable(t *testing.T) {
	k, err := load(t, sampleKey)
	require.NoError(t, err)
	assert.Equal(t, "78a0dbb9ab452c7f47c73aee27504cd41c971003733ffbf51ec38c0fda12de0c", fmt.Sprintf("%x", k.public))
	assert.Equal(t, "key "+k.Fingerprint(), fmt.Sprintf("%#v", k))
}

func TestSavedAnyWay(t *testing.T) {
	want, err := parseKey([]byte(sampleKey))
	require.NoError(t, err)
	for name, text := range map[string]string{
		"Notepad":           "\ufeff" + sampleKey + "\r\n",
		"PowerShell":        inUTF16(binary.LittleEndian, "\ufeff"+sampleKey+"\r\n"),
		"big-endian":        inUTF16(binary.BigEndian, "\ufeff"+sampleKey+"\r\n"),
		"UTF-16, no mark":   inUTF16(binary.LittleEndian, sampleKey),
		"UTF-16, pasted":    inUTF16(binary.LittleEndian, "\ufeff# \u4e0a\u6d77\r\n\u201c"+sampleKey+"\u201d\u200b"),
		"UTF-16, then echo": inUTF16(binary.LittleEndian, "\ufeff"+sampleKey) + "\n",
		"UTF-32":            "\x00\x00\xfe\xff\x00\x00\x00" + strings.Join(strings.Split(sampleKey, ""), "\x00\x00\x00"),
		"Windows-1252":      "# cl\xe9\r\n" + sampleKey + "\xa0\r\n",
		"DOS end of file":   sampleKey + "\r\n\x1a",
		"wrapped in mail":   "\n  " + sampleKey[:40] + "\n  " + sampleKey[40:] + "\n\n",
		"from a chat":       "`" + sampleKey + "`\u00a0\u200b",
		"cmd.exe's echo":    `"` + sampleKey + `" ` + "\r\n",
		"upper case":        strings.ToUpper(sampleKey),
		"with annotations":  "# staging\r" + sampleKey + " # since March",
	} {
		got, err := parseKey([]byte(text))
		require.NoError(t, err, name)
		assert.Equal(t, want, got, name)
	}
}

func TestRefusedFiles(t *testing.T) {
	for _, c := range []struct{ text, cause string }{
		{"", "holds no key"},
		{sampleDigits, "not a tcpverbs key"},
		{"tcpverbs-key-v2:" + sampleDigits, "format is not v1"},
		{sampleKey[:len(sampleKey)-2], "damaged"},
		{sampleKey + "00", "damaged"},
		{strings.Replace(sampleKey, "1f", "1g", 1), "damaged"},
		{sampleKey + "\n" + sampleKey, "more than one key"},
	} {
		_, err := load(t, c.text)
		require.ErrorContains(t, err, c.cause)
		assert.NotContains(t, err.Error(), sampleDigits[8:24])
	}
	_, err := Load("/dev/zero")
	require.ErrorContains(t, err, "longer than")
}

func pipeOf(t *testing.T, text string) string {
	t.Helper()
	r, w, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.Close() })
	_, err = w.WriteString(text)
	require.NoError(t, errors.Join(err, w.Close()))
	return fmt.Sprint("/dev/fd/", r.Fd())
}

func TestKeyInAPipe(t *testing.T) {
	path := pipeOf(t, sampleKey)
	for range 2 {
		k, err := Load(path)
		require.NoError(t, err)
		assert.Equal(t, sampleDigits, fmt.Sprintf("%x", k.secret))
	}
	_, err := Load(pipeOf(t, ""))
	assert.ErrorContains(t, err, "the pipe gave nothing")
}

func TestMissingFileNamedLikeAKey(t *testing.T) {
	_, err := Load("/" + sampleDigits[32:] + "/my key is " + sampleDigits)
	require.ErrorIs(t, err, os.ErrNotExist)
	assert.ErrorContains(t, err, "open /"+sampleDigits[32:]+"/my key is [hidden: it may be a key]: ")
}

func FuzzParseKey(f *testing.F) {
	f.Add([]byte(sampleKey))
	f.Add([]byte(inUTF16(binary.BigEndian, "\ufeff# note\n"+sampleKey)))
	f.Fuzz(func(t *testing.T, data []byte) {
		secret, err := parseKey(data)
		if err != nil {
			return
		}
		again, err := parseKey(fmt.Appendf(nil, "tcpverbs-key-v1:%x", secret))
		require.NoError(t, err)
		require.Equal(t, secret, again)
	})
}
