package perf

import (
	"encoding/binary"
	"fmt"
)

// word returns the eight bytes at an offset of message n. No two places in nearby
// messages have the same.
func word(n uint64, offset int) (w [8]byte) {
	x := (n<<32 + uint64(offset) + 1) * 0x9E3779B97F4A7C15
	binary.LittleEndian.PutUint64(w[:], x^x>>32)
	return w
}

func fill(p []byte, n uint64) {
	for offset := 0; offset < len(p); offset += 8 {
		w := word(n, offset)
		copy(p[offset:], w[:])
	}
}

func compare(p []byte, n uint64) error {
	for offset := 0; offset < len(p); offset += 8 {
		got, want := p[offset:min(offset+8, len(p))], word(n, offset)
		if string(got) != string(want[:len(got)]) {
			return fmt.Errorf("wrong data: message %d has %x at byte %d, not %x", n, got, offset, want[:len(got)])
		}
	}
	return nil
}
