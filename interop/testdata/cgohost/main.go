// Cgohost is a Go program that uses libibverbs through cgo, so that two Go runtimes
// share its process. Its collector must preempt a goroutine that never yields.
package main

// #cgo LDFLAGS: -libverbs
// #include "../pair.h"
import "C"

import "runtime"

func main() {
	p := C.connected_pair(1 << 16)
	go func() {
		for {
		}
	}()
	for range 50 {
		done := make(chan bool)
		go func() { // on whichever thread
			C.copy_once(&p, 1<<15)
			done <- true
		}()
		runtime.GC()
		<-done
	}
}
