// Package framing is the tcpverbs wire format, and enough to write a peer on
// plain sockets. docs/wire.md gives the rules of the conversation.
//
// A connection starts with a [Preamble] each way. TLS follows if both ask for
// it. The side that dialled then sends a [Greeting], and the other answers with
// one. From there on the stream is frames: a [Header] and its payload.
package framing

import (
	"errors"
	"fmt"
)

// Version is the version of the wire format that this package speaks.
const Version = 1

var (
	// ErrMalformed marks bytes that break the format.
	ErrMalformed = errors.New("malformed tcpverbs stream")
	// ErrVersion marks a peer that speaks no version that we do.
	ErrVersion = errors.New("unsupported tcpverbs wire version")
)

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}
