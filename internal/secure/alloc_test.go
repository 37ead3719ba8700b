//go:build !race

// The race detector empties pools at random.

package secure

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAllocations(t *testing.T) {
	assert.LessOrEqual(t, testing.AllocsPerRun(1000, roundTrip(t, 64)), 1.0, "only the one inside crypto/tls")
}
