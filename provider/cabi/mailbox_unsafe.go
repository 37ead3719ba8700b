package main

// #include "abi.h"
import "C"

import (
	"math"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// This file serves front/mailbox.c.

// These compile only if C and Go agree.
var (
	_ [unsafe.Sizeof(mem.Summary{})]byte = [unsafe.Sizeof(C.struct_tv_registered{})]byte{}
	_ [mem.GranuleBits]byte              = [C.TV_GRANULE_BITS]byte{}
)

func openMailbox(box *C.struct_tv_mailbox) {
	mem.Watch(cast[mem.Summary](&box.registered))
	go serveMailbox(box)
}

// serveMailbox waits on a futex rather than on a descriptor, which the program
// might close and use again for a file.
func serveMailbox(box *C.struct_tv_mailbox) {
	const wait = 128 // FUTEX_WAIT_PRIVATE
	for {
		rung := word(&box.bell).Load()
		for next := cast[atomic.Pointer[C.struct_tv_loss]](&box.losses).Swap(nil); next != nil; {
			loss := next
			next = loss.next // once it is done, its memory is the caller's again
			hear(loss)
			answer(&loss.done, 1)
		}
		if asked := word(&box.flushes).Load(); asked != word(&box.flushed).Load() {
			if word(&box.ending).Load() != 0 {
				kmodshim.Exit()
			} else {
				kmodshim.Flush()
			}
			answer(&box.flushed, asked)
		}
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&box.bell)), wait, uintptr(rung), 0, 0, 0)
	}
}

func word(p *C.uint32_t) *atomic.Uint32 { return cast[atomic.Uint32](p) }

func answer(p *C.uint32_t, value uint32) {
	const wake = 129 // FUTEX_WAKE_PRIVATE
	word(p).Store(value)
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(p)), wake, math.MaxInt32, 0, 0, 0)
}
