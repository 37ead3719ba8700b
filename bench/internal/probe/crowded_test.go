package probe

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestLinesAreTimedFromTheFirstBlockUntilTheSpanEnds(t *testing.T) {
	now, calls := time.Unix(1, 0), 0
	m := lineMeter{span: time.Second, now: func() time.Time { return now }, full: func() { calls++ }}
	for _, block := range []string{"before\nthe\nstart\na", "\nb\nc\n", "d\ne", "\nafter the end\n"} {
		fmt.Fprint(&m, block)
		now = now.Add(600 * time.Millisecond)
	}
	assert.Equal(t, 300*time.Millisecond, m.each)
	assert.Equal(t, 1, calls)
}
