package secure

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
	"unicode/utf16"
)

const (
	keyPrefix  = "tcpverbs-key-"
	keyVersion = "v1"
	// maxKeyFile leaves ample room for comments, and refuses a wrong file quickly.
	maxKeyFile = 64 << 10
)

// Write saves the key in a new file that only its owner can read. It never
// replaces a file: the error then matches [os.ErrExist].
func (k *Key) Write(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(f, "%s%s:%x\n", keyPrefix, keyVersion, k.secret)
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		_ = os.Remove(path)
	}
	return err
}

// Load reads a key file. Errors name the file and never quote its contents.
func Load(path string) (*Key, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()

	data, err := io.ReadAll(io.LimitReader(f, maxKeyFile+1))
	if err != nil {
		return nil, err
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
	text := normalize(decode(data))
	if text == "" {
		return secret, errors.New("the file holds no key; `tcpverbs keygen` makes one")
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

// decode reads UTF-16 by its byte-order mark. Anything else is taken as UTF-8,
// less what is invalid there: the key itself is ASCII.
func decode(data []byte) string {
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		if len(data) >= 2 && order.Uint16(data) == '\ufeff' {
			units := make([]uint16, len(data)/2)
			for i := range units {
				units[i] = order.Uint16(data[2*i:])
			}
			return string(utf16.Decode(units))
		}
	}
	return strings.ToValidUTF8(string(data), "")
}

// normalize drops comments, and what editors and mail add: spaces, line breaks,
// quotes and invisible characters, among them the NULs of unmarked UTF-16.
func normalize(text string) string {
	var kept strings.Builder
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		line, _, _ = strings.Cut(line, "#")
		for _, r := range line {
			if !unicode.In(r, unicode.White_Space, unicode.Cc, unicode.Cf, unicode.Quotation_Mark) && r != '`' {
				kept.WriteRune(unicode.ToLower(r))
			}
		}
	}
	return kept.String()
}
