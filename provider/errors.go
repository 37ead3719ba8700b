package provider

import (
	"fmt"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
)

// Errors to test for with errors.Is. A refused call also matches the errno that
// its manual page gives, and a failed request matches its verbs.Status.
var (
	// ErrInvalid marks a bad argument, or a call that the object's state does not allow.
	ErrInvalid error = syscall.EINVAL
	// ErrFull marks a full queue, or a limit of the device.
	ErrFull error = syscall.ENOMEM
	// ErrBusy marks an object that cannot close because others use it.
	ErrBusy error = syscall.EBUSY
	// ErrUnsupported marks a feature that the device lacks.
	ErrUnsupported error = syscall.EOPNOTSUPP
	// ErrClosed marks the use of a closed object.
	ErrClosed = fault.ErrClosed
	// ErrOverrun marks a CQ that was full when a completion came, and its QPs.
	ErrOverrun = progress.ErrOverrun
)

// PostError says which request a post refused. Those before it were posted, and
// those after it were not.
type PostError struct {
	Index int
	Err   error
}

func (e *PostError) Error() string { return fmt.Sprintf("request %d: %v", e.Index, e.Err) }

// Unwrap returns e.Err.
func (e *PostError) Unwrap() error { return e.Err }

func posted(n int, err error) error {
	if err == nil {
		return nil
	}
	return &PostError{Index: n, Err: err}
}
