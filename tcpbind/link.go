package tcpbind

import "time"

// Link is a connected socket, as a link.Link and a link.Pinner.
type Link struct {
	fd int
	zeroCopy
}

// NewLink takes over a socket.
func NewLink(fd int) *Link { return &Link{fd: fd} }

// FD implements link.Link.
func (l *Link) FD() int { return l.fd }

// Abort implements link.Link, with a reset.
func (l *Link) Abort() { Abort(l.fd) }

// Close implements link.Link, with Linger.
func (l *Link) Close(rest []byte, limit time.Duration) <-chan struct{} {
	return Linger(l.fd, rest, limit)
}
