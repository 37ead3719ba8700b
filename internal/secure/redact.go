package secure

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
)

// markedKey matches a key file's line, however it was cut, wrapped or quoted, and
// the same in base64, which is how Kubernetes shows a secret.
const markedKey = `(?i:` + keyPrefix + `v\d+:(?:(?:\s|\\[nrt])*[[:xdigit:]])+)|dGNwdmVyYnMta2V5LXYx[\w+/=]*`

var (
	// Digits that a slash follows name a directory.
	keyInText = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(markedKey + `|[[:xdigit:]]{24,}/?`) })
	keyAsName = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(markedKey + `|^(?:\w+[:=]|0x)?(?:\s*[[:xdigit:]]){48,}\s*$`)
	})
)

// Redact returns a message without anything that may be a key, or much of one.
// Every message that repeats what a person typed goes through it.
func Redact(message string) string {
	return keyInText().ReplaceAllStringFunc(message, func(found string) string {
		if strings.TrimLeft(found, "0123456789abcdefABCDEF") == "/" {
			return found
		}
		return "[hidden: it may be a key]"
	})
}

// IsKey reports whether what was given as a name is a key, and names no file.
func IsKey(name string) bool {
	if !keyAsName().MatchString(name) && !keyAsName().MatchString(filepath.Base(name)) {
		return false
	}
	_, err := os.Lstat(name)
	return err != nil
}
