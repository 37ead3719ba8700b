package cm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/host"
)

// Ports that are chosen for the program come from Linux's usual range.
const (
	firstEphemeral = 32768
	ephemeralPorts = 28232
	// searchStride has no factor in common with ephemeralPorts. It takes a search
	// out of a run of taken ports at once, and in the end visits every port.
	searchStride = 10007
)

// portBook is one manager's share of the host's ports.
type portBook struct {
	first  uint16 // of the TCP ports, since each range has CM ports of its own
	next   int    // among the ephemeral ports; they are taken in order, which keeps the ledger short
	ledger ledger
}

func newPortBook(h *host.Host) *portBook {
	return &portBook{first: h.CMPorts().First, next: rand.N(ephemeralPorts)}
}

// claim is the ownership of a port, on some addresses, among all the processes
// of a network namespace. It is a set of abstract Unix socket names, which need
// no daemon or file, and which the kernel frees when their process ends.
//
// A claimant first takes its own names and then looks for those that clash with
// them, so of two that race at least one sees the other.
type claim struct {
	book   *portBook
	space  framing.CMSpace
	port   uint16
	addrs  []netip.Addr
	shared bool         // it tolerates other shared claims
	held   map[name]int // descriptors by name
	folded []name       // those that have moved to the ledger
}

// name stands for a port on one address.
type name struct {
	first  uint16
	space  framing.CMSpace
	port   uint16
	addr   netip.Addr
	shared bool
}

func (n name) String() string {
	text := fmt.Sprintf("@tcpverbs/cm/%d/%d/%d/%v", n.first, n.space, n.port, n.addr)
	if n.shared {
		text += "/shared"
	}
	return text
}

// claim claims port on addrs, or a free port if port is 0.
func (b *portBook) claim(space framing.CMSpace, addrs []netip.Addr, port uint16, shared bool) (*claim, error) {
	c := &claim{book: b, space: space, port: port}
	if port != 0 {
		return c, c.take(addrs, shared, !shared)
	}
	for range ephemeralPorts {
		c.port = uint16(firstEphemeral + b.next)
		if err := c.take(addrs, shared, true); !errors.Is(err, unix.EADDRINUSE) {
			b.next = (b.next + 1) % ephemeralPorts
			return c, err
		}
		b.next = (b.next + searchStride) % ephemeralPorts
	}
	return nil, fault.New(unix.EADDRNOTAVAIL, "all %d ephemeral rdma_cm ports are in use", ephemeralPorts)
}

// fold frees the descriptors of a claim that will not change again. A name that
// the ledger cannot take keeps its socket.
func (c *claim) fold() {
	for n, fd := range c.held {
		if c.book.ledger.add(n) == nil {
			c.folded = append(c.folded, n)
			delete(c.held, n)
			_ = fds.Close(fd) // nothing was written
		}
	}
}

// change swaps the claim for another on the same port, or fails and keeps it.
// Shared claims that others made meanwhile do not stand in its way.
func (c *claim) change(addrs []netip.Addr, shared bool) error { return c.take(addrs, shared, false) }

// take makes the claim. If alone is set, even a shared claim of another's clashes.
func (c *claim) take(addrs []netip.Addr, shared, alone bool) error {
	next := claim{book: c.book, space: c.space, port: c.port, addrs: addrs, shared: shared, held: map[name]int{}}
	err := next.hold(c.held, alone)
	if err == nil {
		err = next.checkRivals(c.held, alone)
	}
	if errors.Is(err, unix.EADDRINUSE) {
		// Stacks scan a range of ports for a free one.
		err = fault.Limit(unix.EADDRINUSE, "rdma_cm port %d of %v is in use", c.port, addrs[len(addrs)-1])
	}
	if err != nil {
		next.releaseExcept(c.held)
		return err
	}
	c.releaseExcept(next.held)
	*c = next
	return nil
}

func (c *claim) name(addr netip.Addr, shared bool) name {
	return name{c.book.first, c.space, c.port, addr, shared}
}

// hold takes the claim's own names, some of which may be in had already.
func (c *claim) hold(had map[name]int, alone bool) error {
	for _, addr := range c.addrs {
		n := c.name(addr, c.shared)
		fd, ok := had[n]
		if !ok {
			var err error
			if fd, err = bindName(n.String()); c.shared && !alone && errors.Is(err, unix.EADDRINUSE) {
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
func (c *claim) checkRivals(had map[name]int, alone bool) error {
	rivals, err := overlapping(c.addrs)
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
		if clashing = append(clashing, c.name(addr, false)); alone {
			clashing = append(clashing, c.name(addr, true))
		}
	}
	bound := func(n name) bool {
		_, old := had[n]
		_, ours := c.held[n]
		return !old && !ours && unix.Connect(probe, &unix.SockaddrUnix{Name: n.String()}) == nil
	}
	// In this order, since a name is in a ledger before its socket closes.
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
	local, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("listing the host's addresses: %w", err)
	}
	for _, a := range local {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && slices.Contains(addrs, wildcardOf(prefix.Addr())) {
			all = append(all, prefix.Addr())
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

func (c *claim) release() {
	c.releaseExcept(nil)
	for _, n := range c.folded {
		c.book.ledger.remove(n)
	}
	c.held, c.folded = nil, nil
}

func (c *claim) releaseExcept(keep map[name]int) {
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
