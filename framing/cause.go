package framing

import (
	"errors"
	"fmt"
)

// Cause says more than a NakCode does, between peers that have FeatureDetail.
type Cause uint8

// The causes. One that is not known here says nothing.
const (
	CauseKey Cause = iota + 1
	CauseDomain
	CauseRight
	CauseRange
	CauseUnmapped
	CauseQPAccess
	CauseLength
	CauseAlignment
	CauseDepth
	CauseMTU
)

type causedError struct {
	error
	cause Cause
}

// Errorf returns an error for which CauseOf gives c.
func (c Cause) Errorf(format string, args ...any) error {
	return causedError{fmt.Errorf(format, args...), c}
}

// CauseOf returns the cause behind err, or 0.
func CauseOf(err error) Cause {
	e, _ := errors.AsType[causedError](err)
	return e.cause
}
