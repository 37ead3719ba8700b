// Package link has the interfaces between which package progress moves bytes: a [Protocol], which
// makes and takes them, and a [Link], which carries them. Neither knows the other.
//
// As in package io, what only some links or protocols can do is an optional interface.
//
// It is no promised API, and may change in any release.
package link

import (
	"time"

	"golang.org/x/sys/unix"
)

// Link carries bytes each way for one QP. It has one caller at a time, and unless a method says so, none blocks.
//
// A stream link may cut the bytes anywhere. A packet link carries records, each a packet behind its
// length, in a form that it agrees with its protocol: it takes whole ones, as many to a call as there are.
//
// A link that is no Sender, or no Receiver, is a connected socket in that direction. The caller then uses
// FD itself, so that one system call can serve many links.
type Link interface {
	// FD returns a descriptor to wait on, which no other link has.
	FD() int
	// Abort closes the link, and drops whatever is unsent.
	Abort()
	// Close sends rest and closes the link, in the background. The channel closes on delivery, on failure or at the limit.
	Close(rest []byte, limit time.Duration) <-chan struct{}
}

// Sender is a Link that sends for itself. With no room it fails with EAGAIN, or with ENOBUFS if
// its descriptor will not say when there is some.
type Sender interface {
	// Send takes the start of p, which is not empty.
	Send(p []byte) (int, unix.Errno)
	// Gather is Send for many parts.
	Gather(parts [][]byte) (int, unix.Errno)
}

// Receiver is a Link that receives for itself. It returns 0 at the end of the stream, and EAGAIN for nothing yet.
type Receiver interface {
	// Receive fills the start of p, which is not empty.
	Receive(p []byte) (int, unix.Errno)
	// Scatter is Receive for many parts.
	Scatter(parts [][]byte) (int, unix.Errno)
}

// Peeker is a Link that can be looked at without a system call. Its descriptor is a doorbell: always
// writable, and readable only after Listen, or once the other end has gone.
type Peeker interface {
	// Pending reports whether there is input.
	Pending() bool
	// Room reports whether a send that fell short is worth trying again.
	Room() bool
	// Listen asks for one ring when there is input or room. It reports whether there is already, in which case none may come.
	Listen(input, room bool) (ready bool)
	// Ignore undoes Listen.
	Ignore()
	// Answer takes the ring.
	Answer()
}

// Pinner is a socket that takes MSG_ZEROCOPY. The kernel then holds the memory of bytes that count as sent.
type Pinner interface {
	// MayPin reports whether the next send may ask for that.
	MayPin() bool
	// Pinned says that one did, and whether the kernel accepted it.
	Pinned(accepted bool)
	// Released reports whether the kernel holds no memory. Its notices make the descriptor report an error until then.
	Released() bool
	// Revoke resets the connection, and blocks, up to limit, until the kernel holds no memory.
	Revoke(limit time.Duration)
}
