// Package ports shares out rdma_cm's ports among the processes of a host, with no daemon.
// One caller at a time may use a Book and its claims.
package ports

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/netif"
)

// Ports that are chosen for the program come from Linux's usual range.
const (
	firstEphemeral = 32768
	ephemeralPorts = 28232
	// searchStride has no factor in common with ephemeralPorts. It takes a search
	// out of a run of taken ports at once, and in the end visits every port.
	searchStride = 10007
)

// Book is one manager's share of the host's ports.
type Book struct {
	scope uint16
	next  int // among the ephemeral ports; they are taken in order, which keeps the locks few
	locks lockTable
}

// NewBook returns a Book whose claims clash only with those of the same scope.
func NewBook(scope uint16) *Book { return &Book{scope: scope, next: rand.N(ephemeralPorts)} }

// Claim is the ownership of a port, on some addresses, among all the processes
// of a network namespace. It is a set of abstract Unix socket names, which need
// no daemon or file, and which the kernel frees when their process ends.
//
// A claimant first takes its own names and then looks for those that clash with
// them, so of two that race at least one sees the other.
type Claim struct {
	book   *Book
	space  framing.CMSpace
	Port   uint16
	Addrs  []netip.Addr
	Shared bool         // it tolerates other shared claims
	held   map[name]int // descriptors by name
	locked []name       // those that have moved to the lock table
}

// name stands for a port on one address.
type name struct {
	scope  uint16
	space  framing.CMSpace
	port   uint16
	addr   netip.Addr
	shared bool
}

func (n name) String() string {
	text := fmt.Sprintf("@tcpverbs/cm/%d/%d/%d/%v", n.scope, n.space, n.port, n.addr)
	if n.shared {
		text += "/shared"
	}
	return text
}

// Claim claims port on addrs, or a free port if port is 0.
func (b *Book) Claim(space framing.CMSpace, addrs []netip.Addr, port uint16, shared bool) (*Claim, error) {
	c := &Claim{book: b, space: space, Port: port}
	if port != 0 {
		return c, c.take(addrs, shared, !shared)
	}
	for range ephemeralPorts {
		c.Port = uint16(firstEphemeral + b.next)
		if err := c.take(addrs, shared, true); !errors.Is(err, unix.EADDRINUSE) {
			b.next = (b.next + 1) % ephemeralPorts
			return c, err
		}
		b.next = (b.next + searchStride) % ephemeralPorts
	}
	return nil, fault.New(unix.EADDRNOTAVAIL, "all %d ephemeral rdma_cm ports are in use", ephemeralPorts)
}

// InUse reports whether anyone has a port of a scope, on an address or its wildcard.
func InUse(scope uint16, space framing.CMSpace, at netip.AddrPort) bool {
	c := Claim{book: &Book{scope: scope}, space: space, Port: at.Port(), Addrs: []netip.Addr{at.Addr()}}
	return errors.Is(c.checkRivals(nil, false), unix.EADDRINUSE)
}

// Covers reports whether the claim has an address, or its wildcard.
func (c *Claim) Covers(addr netip.Addr) bool {
	return slices.Contains(c.Addrs, addr) || slices.Contains(c.Addrs, wildcardOf(addr))
}

// Compact frees the descriptors of a claim that will not change again. A name that
// the lock table cannot take keeps its socket.
func (c *Claim) Compact() {
	for n, fd := range c.held {
		if c.book.locks.add(n) == nil {
			c.locked = append(c.locked, n)
			delete(c.held, n)
			_ = fds.Close(fd) // nothing was written
		}
	}
}

// Change swaps the claim for another on the same port, or fails and keeps it.
// Shared claims that others made meanwhile do not stand in its way.
func (c *Claim) Change(addrs []netip.Addr, shared bool) error { return c.take(addrs, shared, false) }

// take makes the claim. If alone is set, even a shared claim of another's clashes.
func (c *Claim) take(addrs []netip.Addr, shared, alone bool) error {
	next := Claim{book: c.book, space: c.space, Port: c.Port, Addrs: addrs, Shared: shared, held: map[name]int{}}
	err := next.hold(c.held, alone)
	if err == nil {
		err = next.checkRivals(c.held, alone)
	}
	if errors.Is(err, unix.EADDRINUSE) {
		// Stacks scan a range of ports for a free one.
		err = fault.Limit(unix.EADDRINUSE, "rdma_cm port %d of %v is in use", c.Port, addrs[len(addrs)-1])
	}
	if err != nil {
		next.releaseExcept(c.held)
		return err
	}
	c.releaseExcept(next.held)
	*c = next
	return nil
}

func (c *Claim) name(addr netip.Addr, shared bool) name {
	return name{c.book.scope, c.space, c.Port, addr, shared}
}

// hold takes the claim's own names, some of which may be in had already.
func (c *Claim) hold(had map[name]int, alone bool) error {
	for _, addr := range c.Addrs {
		n := c.name(addr, c.Shared)
		fd, ok := had[n]
		if !ok {
			var err error
			fd, err = bindName(n.String())
			if c.Shared && !alone && errors.Is(err, unix.EADDRINUSE) {
				continue // another sharer shows that the port is in use
			} else if err != nil {
				return err
			}
		}
		c.held[n] = fd
	}
	return nil
}

// checkRivals fails with EADDRINUSE if somebody else holds a name that clashes.
func (c *Claim) checkRivals(had map[name]int, alone bool) error {
	rivals, err := overlapping(c.Addrs)
	if err != nil {
		return err
	}
	probe, err := unixSocket()
	if err != nil {
		return err
	}
	defer fds.Close(probe)
	var clashing []name
	for _, addr := range rivals {
		clashing = append(clashing, c.name(addr, false))
		if alone {
			clashing = append(clashing, c.name(addr, true))
		}
	}
	bound := func(n name) bool {
		_, old := had[n]
		_, ours := c.held[n]
		return !old && !ours && unix.Connect(probe, &unix.SockaddrUnix{Name: n.String()}) == nil
	}
	// In this order, since a name is in a lock table before its socket closes.
	if slices.ContainsFunc(clashing, bound) || anyMarked(clashing) {
		return unix.EADDRINUSE
	}
	return nil
}

// overlapping returns addrs with their wildcards, and with all of the host's
// addresses that their own wildcards stand for.
func overlapping(addrs []netip.Addr) ([]netip.Addr, error) {
	all := slices.Clone(addrs)
	if !addrs[0].IsUnspecified() {
		return append(all, wildcardOf(addrs[0])), nil
	}
	table, err := netif.Read()
	if err != nil {
		return nil, fmt.Errorf("listing the host's addresses: %w", err)
	}
	for _, addr := range table.Addrs() {
		if slices.Contains(addrs, wildcardOf(addr)) {
			all = append(all, addr)
		}
	}
	return all, nil
}

func wildcardOf(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Release frees the port.
func (c *Claim) Release() {
	c.releaseExcept(nil)
	for _, n := range c.locked {
		c.book.locks.remove(n)
	}
	c.held, c.locked = nil, nil
}

func (c *Claim) releaseExcept(keep map[name]int) {
	for n, fd := range c.held {
		if _, ok := keep[n]; !ok {
			_ = fds.Close(fd) // nothing was written
		}
	}
}

func unixSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	return fds.Adopt(fd), nil
}

func bindName(name string) (int, error) {
	fd, err := unixSocket()
	if err != nil {
		return -1, err
	}
	_ = unix.Shutdown(fd, unix.SHUT_RD) // so that nobody can queue datagrams on it
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		_ = fds.Close(fd)
		return -1, os.NewSyscallError("bind", err)
	}
	return fd, nil
}
