package check

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/qp/mem"
)

// Poster returns a number for the goroutine that is calling a verb. A C process replaces it with one for the thread.
var Poster = func() int {
	var text [32]byte // "goroutine 18 [running]"
	words := bytes.Fields(text[:runtime.Stack(text[:], false)])
	id, _ := strconv.Atoi(string(words[1]))
	return id
}

// sleepsLong reports whether a thread is in a sleep that is too long for a loop which waits for something.
func sleepsLong(thread int) bool {
	const long = 20 * time.Millisecond
	var call int
	var args [3]uintptr
	text, _ := fds.ReadFile(fmt.Sprintf("/proc/self/task/%d/syscall", thread))
	if _, err := fmt.Sscanf(string(text), "%d %v %v %v", &call, &args[0], &args[1], &args[2]); err != nil {
		return false
	}
	at := args[0]
	if call == unix.SYS_CLOCK_NANOSLEEP && args[1]&unix.TIMER_ABSTIME == 0 {
		at = args[2]
	} else if call != unix.SYS_NANOSLEEP {
		return false
	}
	var span [16]byte
	return mem.Guard(func() { mem.Place(at).Load(span[:]) }) &&
		(binary.NativeEndian.Uint64(span[:]) > 0 || time.Duration(binary.NativeEndian.Uint64(span[8:])) >= long)
}
