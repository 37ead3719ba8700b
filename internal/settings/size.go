package settings

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
)

// A comma is taken only between groups of three digits, and not before a prefix, where it may be a decimal mark.
var sizeForm = regexp.MustCompile(`^(?:(\d{1,3}(?:,\d{3})+)|(\d+(?:_\d+)*\.?\d*|\.\d+)\s*(?:([kmgt])i?)?)\s*(?:b|bytes?)?$`)

// ParseSize reads a whole number of bytes, such as 4096, 64K, 1.5 MiB or 1,000,000. Prefixes are powers of 1,024, and
// round down.
func ParseSize(text string) (bytes uint64, ok bool) {
	m := sizeForm.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if m == nil {
		return 0, false
	}
	n, err := strconv.ParseFloat(strings.NewReplacer(",", "", "_", "").Replace(m[1]+m[2]), 64)
	n *= map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}[m[3]]
	if err != nil || n >= 1<<63 || n > 0 && n < 1 || m[3] == "" && strings.Contains(m[2], ".") {
		return 0, false
	}
	return uint64(n), true
}

func parseStaging(s string) (uint64, error) {
	size, ok := ParseSize(s)
	if !ok || size < 256<<10 || size > 64<<30 {
		return 0, errors.New("want a size from 256K to 64G, such as 64M")
	}
	return size, nil
}

func formatSize(bytes uint64) string {
	if bytes%(1<<20) == 0 {
		return strconv.FormatUint(bytes>>20, 10) + "M"
	}
	return strconv.FormatUint(bytes, 10)
}
