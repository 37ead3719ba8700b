package provider_test

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapOver replaces the pages of buf with those of a file.
func mapOver(buf []byte, fd int) error {
	_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&buf[0]), uintptr(len(buf)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	return err
}

// unmap makes a hole in the middle of a mapping.
func unmap(buf []byte) error { return unix.MunmapPtr(unsafe.Pointer(&buf[0]), uintptr(len(buf))) }
