package netif

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// This file serves a process that may not use netlink, as under systemd's RestrictAddressFamilies.

// forbidden reports whether an error is a sandbox's refusal of a family of sockets.
func forbidden(err error) bool {
	return errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, fs.ErrPermission)
}

// The ioctls know of no IPv6 address, nor of an interface with no IPv4 one. ProcSubset=pid hides /proc/net, but not this.
const procNet = "/proc/thread-self/net/"

// procLines returns nothing for a file that is absent or hidden.
func procLines(name string) ([]string, error) {
	text, err := fds.ReadFile(procNet + name)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		err = nil
	}
	return strings.Split(string(text), "\n"), err
}

func readWithoutNetlink() (*Table, error) {
	fd, err := ioctlSocket()
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	defer fds.Close(fd)
	ipv4, err := listIPv4(fd)
	ipv6, err6 := procLines("if_inet6")
	devices, errDevices := procLines("dev")
	if err = cmp.Or(err, err6, errDevices); err != nil {
		return nil, fmt.Errorf("list the IP addresses: %w", err)
	}
	t, links := new(Table), map[int]string{}
	find := func(label string) int {
		name, _, _ := strings.Cut(strings.TrimSpace(label), ":")
		index := named(name).number(fd, unix.SIOCGIFINDEX)
		if index != 0 {
			links[index] = name
		}
		return index
	}
	for _, line := range devices {
		find(line)
	}
	for _, r := range ipv4 {
		const at = 4 // of sin_addr
		if mask, ok := r.ask(fd, unix.SIOCGIFNETMASK); ok {
			bits, _ := net.IPMask(mask[at : at+4]).Size()
			t.keep(netip.PrefixFrom(netip.AddrFrom4([4]byte(r.value[at:])), bits), find(unix.ByteSliceToString(r.name[:])), 0)
		}
	}
	for _, line := range ipv6 {
		var ip []byte
		var link, bits, scope, flags int
		if _, err := fmt.Sscanf(line, "%x %x %x %x %x", &ip, &link, &bits, &scope, &flags); err == nil {
			addr, _ := netip.AddrFromSlice(ip)
			t.keep(netip.PrefixFrom(addr, bits), link, byte(flags))
		}
	}
	for index, name := range links {
		t.links = append(t.links, describeLink(fd, index, name))
	}
	slices.SortFunc(t.links, func(a, b net.Interface) int { return cmp.Compare(a.Index, b.Index) })
	t.findDefaultRoutes()
	return t, nil
}

func named(name string) (r ifreq) {
	copy(r.name[:unix.IFNAMSIZ-1], name)
	return r
}

// number returns the answer to an ioctl that gives one, or 0.
func (r ifreq) number(fd int, request uintptr) int {
	value, _ := r.ask(fd, request)
	return int(binary.NativeEndian.Uint32(value))
}

func describeLink(fd, index int, name string) net.Interface {
	r := named(name)
	link := net.Interface{Index: index, Name: name, MTU: r.number(fd, unix.SIOCGIFMTU)}
	flags, _ := r.ask(fd, unix.SIOCGIFFLAGS)
	for theirs, ours := range map[uint16]net.Flags{unix.IFF_UP: net.FlagUp, unix.IFF_RUNNING: net.FlagRunning, unix.IFF_LOOPBACK: net.FlagLoopback} {
		if binary.NativeEndian.Uint16(flags)&theirs != 0 {
			link.Flags |= ours
		}
	}
	if hardware, ok := r.ask(fd, unix.SIOCGIFHWADDR); ok && binary.NativeEndian.Uint16(hardware) == unix.ARPHRD_ETHER {
		link.HardwareAddr = hardware[2:8]
	}
	return link
}

// findDefaultRoutes asks for the way to addresses that are kept for documentation, and so should have no route of their own.
func (t *Table) findDefaultRoutes() {
	for _, far := range []string{"203.0.113.1", "2001:db8:ffff::1"} {
		source, err := sourceFor(netip.Addr{}, netip.MustParseAddr(far), 0)
		if err != nil {
			continue
		}
		r := route{ipv6: source.Is6(), link: t.IndexOf(source), gateway: source}
		if source.Is4() { // for IPv6 the kernel prefers a temporary address, and we a lasting one of its subnet
			r.source = source
		}
		t.routes = append(t.routes, r)
	}
}

// sourceFor returns the address that the kernel would send from. Connecting a UDP socket sends nothing.
func sourceFor(from, to netip.Addr, zone int) (netip.Addr, error) {
	sockaddr := func(addr netip.Addr, port int) unix.Sockaddr {
		if addr.Is4() {
			return &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
		}
		return &unix.SockaddrInet6{Addr: addr.As16(), Port: port, ZoneId: uint32(zone)}
	}
	fd, err := fds.Open(func() (int, error) { return unix.Socket(int(familyOf(to)), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0) })
	if err != nil {
		return netip.Addr{}, err
	}
	defer fds.Close(fd)
	if from.IsValid() {
		if err := unix.Bind(fd, sockaddr(from, 0)); err != nil {
			return netip.Addr{}, err
		}
	}
	if err := unix.Connect(fd, sockaddr(to, discardPort)); err != nil {
		return netip.Addr{}, err
	}
	local, err := unix.Getsockname(fd)
	switch local := local.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrFrom4(local.Addr), nil
	case *unix.SockaddrInet6:
		return netip.AddrFrom16(local.Addr), nil
	}
	return netip.Addr{}, err
}

// everySecond calls f on a goroutine of its own, until stop.
func everySecond(f func()) (stop func()) {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		for tick := time.Tick(time.Second); ; f() {
			select {
			case <-ctx.Done():
				return
			case <-tick:
			}
		}
	}()
	return stop
}
