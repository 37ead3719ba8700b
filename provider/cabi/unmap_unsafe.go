package main

// #include "abi.h"
import "C"

import (
	"runtime/cgo"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// hear serves front/unmap.c, whose thread waits meanwhile.
func hear(loss *C.struct_tv_loss) {
	if handle := cgo.Handle(loss.handle); handle != 0 {
		handle.Value().(*mem.Call).End()
		handle.Delete()
		return
	}
	call := &mem.Call{
		Number: uintptr(loss.number), Args: *cast[[5]uintptr](&loss.args), Serial: uint64(loss.serial),
		Await: func() (int64, bool) { return awaitResult(loss) }, Quiesce: kmodshim.Quiesce,
	}
	if loss.returned != 0 {
		call.End()
	} else if call.Begin() {
		loss.handle = C.uintptr_t(cgo.NewHandle(call))
	}
}

// awaitResult gives up after some seconds, since a cache's hook inside the call may need a lock that the waiter
// has. It counts naps, so that the time for which the process is stopped does not count.
func awaitResult(loss *C.struct_tv_loss) (result int64, ok bool) {
	const naps, napNanoseconds = 50_000, 50_000
	for range naps {
		if word(&loss.returned).Load() != 0 {
			return int64(loss.result), true
		}
		_ = unix.Nanosleep(&unix.Timespec{Nsec: napNanoseconds}, nil) // a short nap does no harm
	}
	return 0, false
}
