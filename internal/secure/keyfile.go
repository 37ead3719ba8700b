package secure

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	keyPrefix  = "tcpverbs-key-"
	keyVersion = "v1"
	// maxKeyFile leaves ample room for comments, and refuses a wrong file quickly.
	maxKeyFile = 64 << 10
)

var (
	errNoKey   = errors.New("the file holds no key; `tcpverbs keygen` makes one")
	errDrained = errors.New("the pipe gave nothing: its writer failed, or another process has read it; `tcpverbs run` reads a pipe once for all the processes that it starts")
)

// Write saves the key in a new file that only its owner can read. It never
// replaces a file: the error then matches [os.ErrExist].
func (k *Key) Write(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = errors.Join(k.writeTo(f), f.Sync(), f.Close()); err != nil {
		_ = os.Remove(path)
	}
	return err
}

func (k *Key) writeTo(w io.Writer) error {
	_, err := fmt.Fprintf(w, "%s%s:%x\n", keyPrefix, keyVersion, k.secret)
	return err
}

// Load reads a key file, which may be a pipe. Errors name the file and never
// quote its contents.
func Load(path string) (*Key, error) {
	if info, err := os.Stat(path); err == nil && isPipe(info) {
		return loadPipe(path, info)
	}
	return read(path, errNoKey)
}

func read(path string, ifEmpty error) (*Key, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: Redact(path), Err: errors.Unwrap(err)}
	}
	defer f.Close()

	data, err := io.ReadAll(io.LimitReader(f, maxKeyFile+1))
	if err != nil {
		return nil, err
	}
	if len(data) == 0 {
		return nil, fmt.Errorf("%s: %w", path, ifEmpty)
	}
	secret, err := parseKey(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return newKey(secret)
}

// Exposed reports whether every user of the machine may read the file at path.
func Exposed(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode().Perm()&0o004 != 0
}

func parseKey(data []byte) (secret [secretSize]byte, err error) {
	if len(data) > maxKeyFile {
		return secret, fmt.Errorf("not a tcpverbs key: longer than %d KiB", maxKeyFile>>10)
	}
	if data, _, err = transform.Bytes(utf.BOMOverride(transform.Nop), data); err != nil {
		return secret, err
	}
	text := normalize(string(data))
	if text == "" {
		return secret, errNoKey
	}
	rest, isKey := strings.CutPrefix(text, keyPrefix)
	version, digits, hasVersion := strings.Cut(rest, ":")
	switch {
	case !isKey || !hasVersion:
		return secret, fmt.Errorf("not a tcpverbs key, which starts with %q; `tcpverbs keygen` makes one", keyPrefix+keyVersion+":")
	case version != keyVersion:
		return secret, fmt.Errorf("the key's format is not %s, the one that this version of tcpverbs reads", keyVersion)
	case strings.Contains(digits, keyPrefix):
		return secret, errors.New("the file holds more than one key")
	}
	raw, err := hex.DecodeString(digits)
	if err != nil || len(raw) != secretSize {
		return secret, fmt.Errorf("the key is damaged: %d hexadecimal digits should follow the colon", 2*secretSize)
	}
	return [secretSize]byte(raw), nil
}

// normalize drops comments, and what editors and mail add: spaces, line breaks,
// quotes and invisible characters, among them the NULs of unmarked UTF-16. Bytes
// that were not Unicode go too: the key itself is ASCII.
func normalize(text string) string {
	var kept strings.Builder
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		line, _, _ = strings.Cut(line, "#")
		for _, r := range line {
			if !unicode.In(r, unicode.White_Space, unicode.Cc, unicode.Cf, unicode.Quotation_Mark) && r != '`' && r != unicode.ReplacementChar {
				kept.WriteRune(unicode.ToLower(r))
			}
		}
	}
	return kept.String()
}
