package main

/*
#cgo LDFLAGS: -Wl,--wrap=pthread_attr_init -Wl,--wrap=x_cgo_mmap
#include "runtime_limits.h"
static int spare_threads(void) { return tv_spare_threads; }
*/
import "C"

import (
	"runtime"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/netpoll"
)

// init finishes what launch.c began.
func init() {
	C.tv_restore_descriptor_limit()
	fds.Guest = true
	fds.Hide(netpoll.Set)
	fds.Hide(netpoll.Bell)
	startThreads(int(C.spare_threads()))
	C.tv_launched()
}

// startThreads leaves the runtime with n idle threads, which it keeps. It then
// needs no more when the process has reached its limit.
func startThreads(n int) {
	var all, done sync.WaitGroup
	all.Add(n)
	for range n {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			all.Done()
			all.Wait()
		})
	}
	done.Wait()
}
