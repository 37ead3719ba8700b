package netif

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

func openNetlink() (int, error) {
	fd, err := fds.Open(func() (int, error) {
		return unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	})
	return fd, os.NewSyscallError("socket", err)
}

// Watch calls changed, on a goroutine of its own, after one interface or any address has changed.
// Without netlink it calls it every second.
func Watch(index int, changed func()) (stop func(), err error) {
	fd, err := openNetlink()
	if forbidden(err) {
		return everySecond(changed), nil
	} else if err != nil {
		return nil, err
	}
	groups := unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR}
	if err := unix.Bind(fd, &groups); err != nil {
		_ = fds.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	concerns := func(m syscall.NetlinkMessage) bool {
		return m.Header.Type > unix.RTM_SETLINK || len(m.Data) >= 8 && int(binary.NativeEndian.Uint32(m.Data[4:])) == index
	}
	s := fds.NewSocket(fd)
	go func() {
		for buffer := make([]byte, 8<<10); ; {
			n, err := s.Read(buffer)
			if err != nil && !errors.Is(err, unix.ENOBUFS) { // which means that some were lost
				return
			}
			if messages, err := syscall.ParseNetlinkMessage(buffer[:n]); n == 0 || err != nil || slices.ContainsFunc(messages, concerns) {
				changed()
			}
		}
	}()
	return func() { _ = s.Close() }, nil
}
