package congestion_test

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/kmodshim/congestion"
)

func TestOnlyASlowAnswerStretchesALimitAndOnlyForThatLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 10 * time.Second
		slow, prompt := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
		congestion.Answered(slow, time.Second)
		congestion.Answered(prompt, 250*time.Millisecond)
		time.Sleep(limit)
		assert.Equal(t, time.Minute, congestion.Stretch(slow, limit))
		assert.Equal(t, limit, congestion.Stretch(prompt, limit))
		time.Sleep(time.Millisecond)
		assert.Equal(t, limit, congestion.Stretch(slow, limit))
	})
}
