package qp

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestRNRTimerCodes(t *testing.T) {
	for code, want := range map[uint8]time.Duration{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 31: 491520} {
		assert.Equal(t, want*time.Microsecond, rnrWait(code), "code %d", code)
	}
}
