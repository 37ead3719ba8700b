// Package standby is the short way from C into Go. An ordinary call through cgo runs 650
// instructions, and takes a lock that all threads share. So a thread makes one such call, on a
// stack of its own, and never returns from it: between verbs it switches back to the program's
// stack, and the runtime takes that for a system call. front/standby.c is the other half.
package standby

import "unsafe"

// Thread is a struct tv_standby.
type Thread struct {
	Program, Engine uintptr // where each side's stack stood when it last switched away
	// Switch is a C function that stores the stack pointer through its first argument and goes on
	// from its second. If it is 0, Serve returns after one call.
	Switch uintptr

	Argument, Second unsafe.Pointer
	Call             uint32 // an index into the handlers, or past them to leave
	Result           int32
}

// Serve runs the thread's calls until it is told to leave.
func Serve(t *Thread, handlers []func(*Thread)) {
	for int(t.Call) < len(handlers) {
		handlers[t.Call](t)
		if t.Switch == 0 {
			return
		}
		entersyscall()
		transfer(&t.Engine, t.Program, t.Switch)
		exitsyscall()
	}
}

// transfer jumps to fn with C's convention. The switch uses under 200 bytes of the goroutine's
// stack, which the runtime keeps free below every frame.
//
//go:noescape
func transfer(save *uintptr, load, fn uintptr)

// The runtime keeps these two names for such use (go.dev/issue/67401).

//go:linkname entersyscall runtime.entersyscall
func entersyscall()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()
