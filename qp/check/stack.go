package check

import (
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/internal/watchpoint"
)

// Stack is the return addresses of some calls, the innermost first, and then zeros. Equal ones are one value.
type Stack [16]uintptr

var stacks struct {
	sync.Mutex
	known map[Stack]*Stack
}

// Intern returns the one value.
func Intern(s *Stack) *Stack {
	stacks.Lock()
	defer stacks.Unlock()
	known := stacks.known[*s]
	if known == nil {
		if stacks.known == nil {
			stacks.known = map[Stack]*Stack{}
		}
		known = new(*s)
		stacks.known[*s] = known
	}
	return known
}

// Here returns where the program has called the verb that this thread is in, or nil. A C process replaces it.
var Here = func() *Stack {
	const ours = 5 // at the least
	var s Stack
	runtime.Callers(ours, s[:])
	return Intern(&s)
}

func stackOfHit(h *watchpoint.Hit) *Stack {
	if runtime.FuncForPC(uintptr(h.PC)) == nil && inStringCode(uintptr(h.PC)) {
		return Intern(&Stack{uintptr(h.Stack)})
	}
	return Intern(&Stack{uintptr(h.PC)})
}

// isOurCopy reports whether a hit is in a copy that tcpverbs has called.
func isOurCopy(h *watchpoint.Hit) bool {
	if f := runtime.FuncForPC(uintptr(h.PC)); f != nil {
		caller, _ := runtime.CallersFrames([]uintptr{uintptr(h.Stack)}).Next()
		return f.Name() == "runtime.memmove" && isOurs(caller)
	}
	return inStringCode(uintptr(h.PC)) && strings.HasPrefix(moduleAt(uintptr(h.Stack)), "libibverbs.so")
}

// modules remembers the answers of moduleAt.
var modules = map[uintptr]string{}

func moduleAt(pc uintptr) string {
	name, known := modules[pc]
	if !known {
		name = filepath.Base(locate([]uintptr{pc})[0].Module)
		modules[pc] = name
	}
	return name
}

// inStringCode reports whether an instruction may be libc's or the Go runtime's.
func inStringCode(pc uintptr) bool {
	if f := runtime.FuncForPC(pc); f != nil {
		file, _ := f.FileLine(pc)
		return filepath.Ext(file) == ".s" && f.Name() != "runtime.memmove"
	}
	return strings.HasPrefix(moduleAt(pc), "libc.so") || strings.HasPrefix(moduleAt(pc), "libc-")
}

// frames returns the program's own.
func (s *Stack) frames() (frames []report.Frame) {
	var pcs []uintptr
	for i := 0; s != nil && i < len(s) && s[i] != 0; i++ {
		pcs = append(pcs, s[i])
	}
	if pcs == nil {
		return nil
	} else if runtime.FuncForPC(pcs[0]) == nil {
		return locate(pcs)
	}
	for calls, more := runtime.CallersFrames(pcs), true; more; {
		var f runtime.Frame
		f, more = calls.Next()
		if strings.HasPrefix(f.Function, "testing.") || f.Function == "runtime.main" || f.Function == "runtime.goexit" {
			break
		} else if frames != nil || !isOurs(f) {
			frames = append(frames, report.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
	}
	return frames
}

func isOurs(f runtime.Frame) bool {
	pkg, ours := strings.CutPrefix(f.Function, "github.com/tcpverbs/tcpverbs/")
	return ours && !strings.HasSuffix(f.File, "_test.go") && (strings.HasPrefix(pkg, "qp") || strings.HasPrefix(pkg, "kmodshim") || strings.HasPrefix(pkg, "provider"))
}

// locate names each address by the file that is mapped there.
func locate(pcs []uintptr) []report.Frame {
	frames := make([]report.Frame, len(pcs))
	for i, pc := range pcs {
		frames[i].Offset = uint64(pc)
	}
	maps, _ := fds.ReadFile("/proc/thread-self/maps") // without it the bare addresses stay
	for line := range strings.Lines(string(maps)) {
		var start, end, offset uintptr
		var rights string
		_, path, isFile := strings.Cut(line, " /")
		if _, err := fmt.Sscanf(line, "%x-%x %s %x", &start, &end, &rights, &offset); err != nil || !isFile {
			continue
		}
		for i, pc := range pcs {
			if start <= pc && pc < end {
				frames[i] = report.Frame{Module: "/" + strings.TrimSuffix(path, "\n"), Offset: uint64(pc - start + offset)}
			}
		}
	}
	return frames
}
