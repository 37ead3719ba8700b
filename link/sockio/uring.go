package sockio

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

var uringProbe struct {
	sync.Mutex
	batch *Batch // kept, as every ring is
}

// CheckUring says why io_uring cannot drive sockets here, if it cannot.
func CheckUring() error {
	uringProbe.Lock()
	defer uringProbe.Unlock()
	if uringProbe.batch != nil {
		return nil
	}
	b, err := NewBatch(true)
	if err != nil {
		return err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("trying io_uring: %w", err)
	}
	defer unix.Close(pair[0])
	defer unix.Close(pair[1])
	// Kernels before 5.6 have rings, but no such requests.
	b.Send(pair[0], [][]byte{{1}}, false)
	b.run(true)
	if _, errno := b.Result(0); errno != 0 {
		return fmt.Errorf("a send on io_uring: %w", errno)
	}
	if err := b.Lost(); err != nil {
		return err
	}
	uringProbe.batch = b
	return nil
}
