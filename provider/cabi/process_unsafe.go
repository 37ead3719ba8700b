package main

/*
#cgo CFLAGS: -D_GNU_SOURCE -Wall -Werror
#cgo LDFLAGS: -Wl,--wrap=sigaction -Wl,--wrap=pthread_create -Wl,--wrap=pthread_key_create -Wl,--wrap=x_cgo_getstackbound
#cgo LDFLAGS: -Wl,--wrap=crosscall2
#include "abi.h"
#include "host.h"
extern char **environ;
*/
import "C"

import (
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/provider"
)

// tv_go_attach makes the runtime adopt the calling thread.
//
//export tv_go_attach
func tv_go_attach() C.int {
	// A thread that has returned to C, or a worker that sleeps, keeps its P until the
	// runtime's monitor takes it, which can be milliseconds. So each gets its own.
	const spare, step = 2, 8
	want := min(int(callers.Add(1))+progress.MaxWorkers+spare, 2*runtime.NumCPU()+3*step)
	if want > runtime.GOMAXPROCS(0) {
		runtime.GOMAXPROCS((want + step - 1) / step * step)
	}
	return 0
}

// callers counts the threads that have ever called.
var callers atomic.Int32

//export tv_go_start
func tv_go_start(mailbox *C.struct_tv_mailbox, descriptors *C.struct_tv_descriptors) C.int {
	progress.ForeignCallers = true
	bits, count := fds.Table()
	descriptors.bits, descriptors.count = (*C.uchar)(bits), C.size_t(count)
	openMailbox(mailbox)
	return 0
}

// followEnvironment brings our settings up to date with C's environment. The
// runtime saw only the one that the process started with, and a program may
// set a variable for itself or for a child that it forks.
func followEnvironment() {
	now := map[string]string{}
	for p := C.environ; p != nil && *p != nil; p = (**C.char)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) {
		if name, value, _ := strings.Cut(C.GoString(*p), "="); settings.Reads(name) {
			now[name] = value
		}
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := now[name]; !kept && settings.Reads(name) {
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range now {
		if old, ok := os.LookupEnv(name); !ok || old != value {
			_ = os.Setenv(name, value) // it came from an environment, so it is valid
		}
	}
}

// openProvider opens a device with the process's settings.
func openProvider(name string) (*provider.Device, error) {
	followEnvironment()
	// Valgrind does not see what a ring receives, and would call it uninitialised.
	if s, err := settings.FromEnv(os.Environ()); err == nil && s.IO == settings.IOAuto && C.tv_engine_on_valgrind() {
		return provider.OpenDevice(name, provider.WithIO(string(settings.IOEpoll)))
	}
	return provider.OpenDevice(name)
}

// findDevices is for what needs no open device.
func findDevices() ([]*host.Host, error) {
	followEnvironment()
	s, err := settings.FromEnv(os.Environ())
	if err != nil {
		return nil, err
	}
	return host.All(s)
}

// processLog is for refusals that have no device to log them.
var processLog = sync.OnceValue(func() *diag.Logger {
	s, err := settings.FromEnv(os.Environ())
	if err != nil {
		s = settings.Default()
	}
	return diag.New(s.Log)
})
