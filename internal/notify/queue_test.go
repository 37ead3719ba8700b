package notify

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Readers that all saw one token must all come back, and none may lose it.
func TestRacingReadersOnAnOldKernel(t *testing.T) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_SEMAPHORE)
	require.NoError(t, err)
	defer unix.Close(fd)
	require.False(t, readOnOldKernel(fd))
	for range 200 {
		var readers sync.WaitGroup
		var got atomic.Bool
		addTokens(fd, 1)
		for range 4 {
			readers.Go(func() {
				if readOnOldKernel(fd) {
					got.Store(true)
				}
			})
		}
		readers.Wait()
		require.True(t, got.Load())
	}
}
