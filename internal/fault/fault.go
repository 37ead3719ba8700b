// Package fault makes the errors of refused calls: a sentence for people, and
// the errno that the verb's manual page gives.
package fault

import (
	"errors"
	"fmt"
	"syscall"
)

type refusal struct {
	errno syscall.Errno
	quiet bool
	text  string
}

func (r *refusal) Error() string { return r.text }
func (r *refusal) Unwrap() error { return r.errno }

// New returns an error for a caller's mistake. It matches errno in errors.Is.
func New(errno syscall.Errno, format string, args ...any) error {
	return &refusal{errno: errno, text: fmt.Sprintf(format, args...)}
}

// Invalid is New with EINVAL.
func Invalid(format string, args ...any) error { return New(syscall.EINVAL, format, args...) }

// Limit is New for a refusal that correct programs provoke, when they probe a
// limit or a feature, or fill a queue.
func Limit(errno syscall.Errno, format string, args ...any) error {
	return &refusal{errno: errno, quiet: true, text: fmt.Sprintf(format, args...)}
}

// Quiet reports whether err came from Limit.
func Quiet(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && r.quiet
}

// Errno returns the errno behind err, or EINVAL if it has none.
func Errno(err error) syscall.Errno {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return syscall.EINVAL
}

// ErrClosed is the error for using an object after closing it.
var ErrClosed = New(syscall.EBADF, "the object is closed")
