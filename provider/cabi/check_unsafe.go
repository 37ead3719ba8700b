package main

// #include "abi.h"
import "C"

import (
	"errors"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/standby"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file serves front/check.c.

var _ check.Stack = [C.TV_STACK]uintptr{}

// stacks has where each thread has called its latest verb.
var stacks struct {
	sync.Mutex
	byThread map[int]*check.Stack
}

func init() {
	stacks.byThread = map[int]*check.Stack{}
	check.Poster = unix.Gettid
	check.Here = func() *check.Stack {
		thread := unix.Gettid()
		stacks.Lock()
		defer stacks.Unlock()
		return stacks.byThread[thread]
	}
}

func noteStack(t *standby.Thread) {
	thread, stack := unix.Gettid(), check.Intern((*check.Stack)(t.Argument))
	stacks.Lock()
	defer stacks.Unlock()
	stacks.byThread[thread] = stack
}

// countHandle tells the check which handle it is. The provider knows only where it leads.
func countHandle(c *C.struct_tv_ah, change int) {
	handle := check.Handle{To: cast[verbs.Dest](&c.destination).GID, Tag: uint8(c.destination.handle)}
	bridge.Device(ahOf(c).dev.Device).Host().Checker.CountHandle(handle, change)
}

// checkRefusal reports the failures of verbs that only C can meet.
func (d *device) checkRefusal(verb string, err error) {
	checker := bridge.Device(d.Device).Host().Checker
	if errors.Is(err, provider.ErrClosed) {
		checker.Called(report.DestroyOrder, "%s comes after ibv_close_device, which must be last", verb)
	} else if errors.Is(err, syscall.EDEADLK) {
		checker.Called(report.DestroyOrder, "%s: %v", verb, err)
	}
}
