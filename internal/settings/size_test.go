package settings

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestParseSize(t *testing.T) {
	for want, forms := range map[uint64][]string{
		0:       {"0", "0K"},
		4:       {"4", "4B", "4 bytes", " 04\r\n"},
		1 << 20: {"1M", "1m", "1MB", "1 MiB", "1Mi", "1024k", "1048576", "1,048,576", "1_048_576 B", "1.0M"},
		3 << 29: {"1.5G", "1536 mbytes"},
		1 << 39: {".5T"},
	} {
		for _, form := range forms {
			got, ok := ParseSize(form)
			assert.Equal(t, []any{want, true}, []any{got, ok}, form)
		}
	}
	for _, form := range []string{"", "M", "-1", "1.5", "1.000", "1,5M", "1,500M", "1Mbit", "1M/s", "1e6", "0x10", "0.0001k", "9999999999T", strings.Repeat("9", 400)} {
		_, ok := ParseSize(form)
		assert.False(t, ok, form)
	}
}
