// Package notify is a queue of events that a Go program waits on with a
// context, and a C program through a descriptor.
package notify

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
)

// Queue holds events in order. Each event has a token, and whoever holds a
// token may call Take. Once FD has been called, tokens wait in an eventfd, so
// that C can block in read(2) with its usual signals, cancellation and
// O_NONBLOCK. The zero value is ready, and safe for concurrent use.
type Queue[T any] struct {
	mu       sync.Mutex
	events   fifo.Queue[T]
	tokens   int           // not yet in the eventfd
	spinners int           // callers that will Claim, so need no wake-up
	changed  chan struct{} // closed to wake Wait; nil while nobody waits
	closed   bool

	fdMu  sync.RWMutex // keeps the descriptor open while it is used; taken before mu
	fd    fds.Loan
	hasFD bool
}

// FD returns the eventfd, which it makes on first use. Reading eight bytes
// from it gives one token. Close closes it, unless the program has.
func (q *Queue[T]) FD() (int, error) {
	defer q.Signal()
	q.fdMu.Lock()
	defer q.fdMu.Unlock()
	if !q.hasFD {
		fd, err := fds.Lend(func() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_SEMAPHORE) })
		if err != nil {
			return -1, fmt.Errorf("making an event descriptor: %w", err)
		}
		q.fd, q.hasFD = fd, true
	}
	return q.fd.FD(), nil
}

// Push adds an event and wakes a waiter.
func (q *Queue[T]) Push(event T) {
	q.Add(event)
	q.Signal()
}

// Add adds an event and wakes nobody. The caller follows it with Signal, once
// it has dropped the locks that the waiter will want.
func (q *Queue[T]) Add(event T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		*q.events.Push() = event
		q.tokens++
	}
}

// Signal wakes waiters for the events added so far.
func (q *Queue[T]) Signal() {
	q.fdMu.RLock()
	defer q.fdMu.RUnlock()
	q.mu.Lock()
	tokens := 0
	if q.tokens > 0 && q.spinners == 0 {
		q.wake()
		if q.hasFD {
			tokens, q.tokens = q.tokens, 0
		}
	}
	q.mu.Unlock()
	if tokens > 0 {
		q.fd.Use(func(fd int) { addTokens(fd, tokens) })
	}
}

func (q *Queue[T]) wake() {
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
}

// Spin calls work until there is a token or work returns false, and reports
// whether the caller now holds a token. An event that arrives meanwhile costs
// no system call.
func (q *Queue[T]) Spin(work func() bool) bool {
	q.mu.Lock()
	q.spinners++
	waiting := q.events.Len() > q.tokens
	q.mu.Unlock()
	claimed := waiting && q.readToken()
	for more := true; !claimed && more; {
		if claimed = q.claimLocal(); !claimed {
			more = work()
		}
	}
	q.mu.Lock()
	q.spinners--
	q.mu.Unlock()
	q.Signal()
	return claimed
}

// Claim takes a token if one is there, without blocking.
func (q *Queue[T]) Claim() bool { return q.claimLocal() || q.readToken() }

func (q *Queue[T]) claimLocal() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.tokens == 0 {
		return false
	}
	q.tokens--
	return true
}

// readToken takes a token from the eventfd, whose O_NONBLOCK is the program's
// to set.
func (q *Queue[T]) readToken() (got bool) {
	q.fdMu.RLock()
	defer q.fdMu.RUnlock()
	if !q.hasFD {
		return false
	}
	q.fd.Use(func(fd int) {
		var b [8]byte
		_, err := unix.Preadv2(fd, [][]byte{b[:]}, -1, unix.RWF_NOWAIT)
		got = err == nil || errors.Is(err, unix.EOPNOTSUPP) && readOnOldKernel(fd)
	})
	return got
}

// readOnOldKernel does without RWF_NOWAIT, which an eventfd takes from Linux 5.8. Another reader may
// get in after the poll. Spare tokens then end the wait, and whoever gets one finds no event and waits again.
func readOnOldKernel(fd int) bool {
	n, err := 0, error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		n, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
	}
	if n <= 0 {
		return false
	}
	var rescue sync.WaitGroup
	defer rescue.Wait()
	done := make(chan struct{})
	defer close(done)
	rescue.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(10 * time.Millisecond):
				addTokens(fd, 1)
			}
		}
	})
	var b [8]byte
	_, err = unix.Read(fd, b[:])
	return err == nil
}

func addTokens(fd, n int) {
	var b [8]byte
	binary.NativeEndian.PutUint64(b[:], uint64(n))
	_, _ = unix.Write(fd, b[:]) // the count cannot overflow
}

// Take spends a token on the oldest event. It finds none if the event was
// removed meanwhile; the caller then waits again.
func (q *Queue[T]) Take() (event T, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.events.Len() == 0 {
		return event, false
	}
	slot := q.events.Pop()
	event, *slot = *slot, event
	return event, true
}

// Wait returns the oldest event, waiting for one if need be.
func (q *Queue[T]) Wait(ctx context.Context) (event T, err error) {
	for {
		q.mu.Lock()
		if q.changed == nil {
			q.changed = make(chan struct{})
		}
		changed, closed := q.changed, q.closed
		q.mu.Unlock()
		if closed {
			return event, fault.ErrClosed
		}
		if q.Claim() {
			if event, ok := q.Take(); ok {
				return event, nil
			}
			continue
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return event, ctx.Err()
		}
	}
}

// Remove withdraws the events that match, with their tokens.
func (q *Queue[T]) Remove(match func(T) bool) {
	q.mu.Lock()
	removed := q.events.Remove(func(event *T) bool { return match(*event) })
	q.mu.Unlock()
	for ; removed > 0 && q.Claim(); removed-- {
	}
}

// Close drops the events, closes the descriptor and fails every Wait.
func (q *Queue[T]) Close() {
	q.fdMu.Lock()
	defer q.fdMu.Unlock()
	if q.hasFD {
		q.fd.Close()
		q.hasFD = false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed, q.events, q.tokens = true, fifo.Queue[T]{}, 0
	q.wake()
}
