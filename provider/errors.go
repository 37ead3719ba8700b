package provider

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/verbs"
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
	// ErrPeerLost marks a peer that went without closing its Conn: it was killed, or could
	// not be reached. One that stayed silent for the time limit also matches syscall.ETIMEDOUT.
	ErrPeerLost = errors.New("lost the peer")
)

// peerLost wraps a cause in ErrPeerLost. A dead peer's socket gives io.EOF too, which must not pass for a clean close.
func peerLost(cause error) error {
	if errors.Is(cause, io.EOF) {
		status, _ := errors.AsType[verbs.Status](cause)
		cause = retold{cause.Error(), status}
	}
	return fmt.Errorf("%w: %w", ErrPeerLost, cause)
}

// retold has the text of an error, and matches only its status.
type retold struct {
	text   string
	status verbs.Status
}

func (e retold) Error() string { return e.text }

func (e retold) Is(target error) bool { return e.status != verbs.Success && target == e.status }

// OpError is the error of one of [Blocking]'s calls. It matches both Err and Status.
type OpError struct {
	Op string // such as "send"
	// Status is that of the call's own completion, or verbs.Success if it had none.
	// It is verbs.WRFlushErr where something else ended the QP first.
	Status verbs.Status
	// Err is the context's error, a refusal such as [ErrInvalid], or why the QP ended: io.EOF if the peer
	// closed its Conn, [ErrClosed] if this end did, [ErrPeerLost], or else what [QP.Err] gives.
	Err error
	// InFlight says that the context ended after the request was posted, so the peer may yet see it.
	InFlight bool
}

func (e *OpError) Error() string {
	if errors.Is(e.Err, io.EOF) {
		return e.Op + ": the peer has closed the connection"
	}
	return fmt.Sprintf("%s: %v", e.Op, e.Err)
}

// Unwrap returns Err, and any Status.
func (e *OpError) Unwrap() []error {
	if e.Status == verbs.Success {
		return []error{e.Err}
	}
	return []error{e.Err, e.Status}
}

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
