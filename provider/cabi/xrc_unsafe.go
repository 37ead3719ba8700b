package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// fileID names the file of an XRC domain. It is zero for a domain with none.
type fileID struct{ device, inode uint64 }

// sharedXRCD is a domain, which each opening of its file on one context shares.
type sharedXRCD struct {
	*provider.XRCD
	dev      *device
	file     fileID
	held     int // a descriptor of that file, or -1
	openings int
}

// holdFile keeps a file's inode, as the kernel does for a domain, so that no other file gets its number.
// A copy of fd would keep the program's flock, and end its record locks when closed, so that is only for want of /proc.
func holdFile(fd int) (int, error) {
	held, err := fds.Open(func() (int, error) {
		return unix.Open(fmt.Sprint("/proc/thread-self/fd/", fd), unix.O_PATH|unix.O_CLOEXEC, 0)
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES) {
		return fds.Duplicate(fd)
	}
	return held, err
}

func (x *sharedXRCD) releaseFile() {
	if x.held >= 0 {
		_ = fds.Close(x.held) // nothing was written
	}
}

func (x *sharedXRCD) Close() error {
	x.dev.xrcMu.Lock()
	defer x.dev.xrcMu.Unlock()
	if x.openings == 1 {
		if err := x.XRCD.Close(); err != nil {
			return err
		}
		delete(x.dev.xrcds, x.file)
		x.releaseFile()
	}
	x.openings--
	return nil
}

func (d *device) openXRCD(fd, flags int) (*sharedXRCD, error) {
	var file syscall.Stat_t
	if fd == -1 && flags&syscall.O_CREAT == 0 {
		return nil, fault.Invalid("a domain with no file needs O_CREAT")
	} else if err := syscall.Fstat(fd, &file); fd != -1 && err != nil {
		return nil, fault.New(syscall.EBADF, "descriptor %d: %v", fd, err)
	}
	d.xrcMu.Lock()
	defer d.xrcMu.Unlock()
	id := fileID{file.Dev, file.Ino}
	x := d.xrcds[id]
	switch {
	case x != nil && flags&syscall.O_EXCL != 0:
		return nil, fault.Invalid("the file has a domain already, and oflags has O_EXCL")
	case x == nil: // even without O_CREAT, since another process may have made it
		x = &sharedXRCD{dev: d, file: id, held: -1}
		var err error
		if fd != -1 {
			if x.held, err = holdFile(fd); err != nil {
				return nil, fmt.Errorf("keeping the domain's file: %w", err)
			}
		}
		if x.XRCD, err = d.OpenXRCD(); err != nil {
			x.releaseFile()
			return nil, err
		}
		if fd != -1 {
			d.xrcds[id] = x
		}
	}
	x.openings++
	return x, nil
}

func xrcdOf(c *C.struct_ibv_xrcd) *handle[*sharedXRCD] {
	return (*handle[*sharedXRCD])(cast[C.struct_tv_xrcd](c)._go)
}

//export tv_go_open_xrcd
func tv_go_open_xrcd(context *C.struct_tv_context, c *C.struct_tv_xrcd, attr *C.struct_ibv_xrcd_init_attr) C.int {
	const verb = "ibv_open_xrcd"
	d := deviceOf(context)
	if attr.comp_mask != C.IBV_XRCD_INIT_ATTR_FD|C.IBV_XRCD_INIT_ATTR_OFLAGS {
		return d.errno(verb, fault.Invalid("comp_mask is %#x, and must name fd and oflags", attr.comp_mask))
	}
	x, err := d.openXRCD(int(attr.fd), int(attr.oflags))
	if err == nil {
		hold(d, x, &c.ibv.context, &c._go)
	}
	return d.errno(verb, err)
}

//export tv_go_close_xrcd
func tv_go_close_xrcd(c *C.struct_ibv_xrcd) C.int { return xrcdOf(c).destroy("ibv_close_xrcd") }

//export tv_go_create_xrc_srq
func tv_go_create_xrc_srq(c *C.struct_tv_srq, init *C.struct_ibv_srq_init_attr_ex) C.int {
	x := xrcdOf(init.xrcd)
	srq, err := x.obj.CreateSRQ(pdOf(cast[C.struct_tv_pd](init.pd)).obj, cqOf(cast[C.struct_tv_cq](init.cq)).obj,
		verbs.SRQAttr{MaxWR: uint32(init.attr.max_wr), MaxSGE: uint32(init.attr.max_sge)})
	if err == nil {
		holdSRQ(x.dev, srq, c, &init.attr)
	}
	return x.dev.errno("ibv_create_srq_ex", err)
}

// tv_go_xrc_qp makes a target QP or, given a number, opens one.
//
//export tv_go_xrc_qp
func tv_go_xrc_qp(xrcd *C.struct_ibv_xrcd, c *C.struct_tv_qp, qpn *C.uint32_t) C.int {
	x, verb := xrcdOf(xrcd), "ibv_create_qp"
	open := x.obj.CreateQP
	if qpn != nil {
		verb, open = "ibv_open_qp", func() (*provider.QP, error) { return x.obj.OpenQP(uint32(*qpn)) }
	}
	qp, err := open()
	if err == nil {
		holdQP(x.dev, qp, c, nil)
		c.ibv.qp_base.state = uint32(qp.State())
	}
	return x.dev.errno(verb, err)
}
