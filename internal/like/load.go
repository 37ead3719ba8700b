package like

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// longestFile has room for hundreds of cards, and refuses a wrong file quickly.
const longestFile = 4 << 20

// loaded is the process's last reading of each source. A pipe gives its bytes once, a program
// may leave the folder that a relative name starts from, and parsing again would cost each look at sysfs.
var loaded struct {
	sync.Mutex
	from map[string]reading
}

type reading struct {
	text  string
	cards []*Card
}

// IsText reports whether a source is the description itself, as from Condense, and names no file.
func IsText(source string) bool { return strings.HasPrefix(source, nameKey+":") }

// IsFleeting reports whether a source is a pipe or a descriptor, which other processes could not read.
func IsFleeting(source string) bool {
	info, err := os.Stat(source)
	return err == nil && !info.Mode().IsRegular() || source == "/dev/stdin" || strings.HasPrefix(source, "/dev/fd/") || strings.HasPrefix(source, "/proc/self/")
}

// Load returns the cards of a file, or of text. The caller must not change them.
func Load(source string) ([]*Card, error) {
	loaded.Lock()
	defer loaded.Unlock()
	last, known := loaded.from[source]
	if known && IsFleeting(source) {
		return last.cards, nil
	}
	text, err := read(source)
	if known && (text == last.text || err != nil && !filepath.IsAbs(source)) {
		return last.cards, nil
	} else if err != nil {
		return nil, err
	}
	cards, err := Parse(text)
	if err != nil {
		return nil, fmt.Errorf("%.200s: %w", source, err)
	}
	if loaded.from == nil {
		loaded.from = map[string]reading{}
	}
	loaded.from[source] = reading{text, cards}
	return cards, nil
}

func read(source string) (string, error) {
	if IsText(source) {
		return source, nil
	}
	f, err := os.Open(source)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), longestFile+1))
	if len(text) > longestFile {
		return "", fmt.Errorf(`%s is longer than %d MiB; want the output of "ibv_devinfo -v"`, source, longestFile>>20)
	}
	return string(text), err
}
