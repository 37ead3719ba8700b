package shmbind

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEitherWayCopiesItsLinesAlone(t *testing.T) {
	lines := func(seed byte) []byte {
		p := noise(2*longPart, seed)
		return p[-intoLine(p)&(cacheLine-1):][:longPart]
	}
	for _, lead := range []int8{mostLead, -mostLead} {
		c := copier{lead: lead}
		for i := range 2 * trialEvery {
			to, from, n := lines(0), lines(byte(i+1)), (i%100+1)*cacheLine
			want := append(bytes.Clone(from[:n]), to[n:]...)
			c.copy(to[:n], from[:n])
			require.True(t, bytes.Equal(want, to))
		}
	}
}

func TestOneOddTrialChangesNothingAndAFewDo(t *testing.T) {
	var c copier
	for _, wins := range []bool{true, false, true} {
		for range 10 {
			c.score(!wins)
		}
		for trial := range mostLead {
			c.score(wins)
			assert.Equal(t, trial == mostLead-1, c.lead > 0 == wins)
		}
	}
}
