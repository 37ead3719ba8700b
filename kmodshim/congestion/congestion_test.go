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

func TestTimerWaitsForAsLongAsTheCongestionLasts(t *testing.T) {
	for i, c := range []struct{ congested, want time.Duration }{{0, 10}, {20, 30}, {100, 60}} {
		synctest.Test(t, func(t *testing.T) {
			host, start := netip.AddrFrom4([4]byte{198, 51, 100, byte(i)}), time.Now()
			fired := make(chan time.Duration, 1)
			congestion.AfterFunc(host, 10*time.Second, func(late time.Duration) {
				assert.Zero(t, late)
				fired <- time.Since(start)
			})
			for range c.congested {
				time.Sleep(time.Second)
				congestion.Answered(host, time.Second)
			}
			assert.InDelta(t, c.want*time.Second, <-fired, float64(congestion.Slow))
		})
	}
}
