package settings

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/tcpverbs/tcpverbs/internal/secure"
)

// KeyVariable names the key file.
const KeyVariable = Prefix + "KEY_FILE"

// Reads reports whether [FromEnv] has any interest in a variable of that name.
func Reads(name string) bool { return strings.HasPrefix(name, Prefix) || resemblesKey(name) }

// resemblesKey reports whether name may have been meant as TCPVERBS_KEY_FILE.
func resemblesKey(name string) bool {
	const slips = 2 // two letters that changed places count as two
	typed, product := letters(name), letters(Prefix)
	before, _, hasKey := strings.Cut(typed, "KEY")
	return hasKey && (strings.HasPrefix(before, product) || within(slips, before, product)) || within(slips, typed, letters(KeyVariable))
}

// letters returns those of a name, in upper case.
func letters(name string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsLetter(r) {
			return -1
		}
		return unicode.ToUpper(r)
	}, name)
}

// within reports whether adding, dropping or changing up to that many letters makes a into b.
func within(edits int, a, b string) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	if a == "" || b == "" {
		return len(a)+len(b) <= edits
	}
	return edits > 0 && (within(edits-1, a[1:], b) || within(edits-1, a, b[1:]) || within(edits-1, a[1:], b[1:]))
}

func unknownName(name string) error {
	shown := secure.Redact(name)
	if resemblesKey(name) {
		return fmt.Errorf("unknown setting %.80q: did you mean %s?", shown, KeyVariable)
	}
	typed := letters(strings.TrimPrefix(name, Prefix))
	var all []string
	for _, d := range definitions {
		if known := letters(d.Name); len(typed) > 2 && (strings.HasPrefix(known, typed) || strings.HasPrefix(typed, known)) {
			return fmt.Errorf("unknown setting %.80q: did you mean %s?", shown, d.Variable())
		}
		all = append(all, d.Variable())
	}
	return fmt.Errorf("unknown setting %.80q: the settings are %s", shown, strings.Join(all, ", "))
}
