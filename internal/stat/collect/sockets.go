package collect

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/stat"
)

// self is not /proc/self, which follows the main thread: dial may have left
// that in another namespace.
const self = "/proc/thread-self"

// A socket is where a process answers. Its name holds only in one network namespace.
type socket struct {
	name     string
	proc     string // the /proc folder of some process in that namespace
	innerPID int    // the owner's pid as it sees it, from the name
	wantPID  int    // if not 0, any other owner is passed over
}

// socketsIn lists the sockets in the network namespace of one process.
func socketsIn(proc string) ([]socket, error) {
	table, err := os.ReadFile(proc + "/net/unix")
	if err != nil {
		return nil, err
	}
	const flags, path, listening = 3, 7, "00010000"
	var sockets []socket
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) != path+1 || fields[flags] != listening {
			continue
		}
		rest, ours := strings.CutPrefix(fields[path], stat.SocketPrefix)
		number, _, _ := strings.Cut(rest, "/")
		if pid, err := strconv.Atoi(number); ours && err == nil {
			sockets = append(sockets, socket{name: fields[path], proc: proc, innerPID: pid})
		}
	}
	return sockets, nil
}

// namespace names a process's network namespace, if this user may know it.
func namespace(proc string) string {
	name, _ := os.Readlink(proc + "/ns/net")
	return name
}

func allSockets() ([]socket, error) {
	sockets, err := socketsIn(self)
	if err != nil {
		return nil, err
	}
	procs, err := filepath.Glob("/proc/[0-9]*")
	seen := map[string]bool{"": true, namespace(self): true}
	for _, proc := range procs {
		if ns := namespace(proc); !seen[ns] {
			more, err := socketsIn(proc) // fails if the process has just ended
			sockets, seen[ns] = append(sockets, more...), err == nil
		}
	}
	return sockets, err
}

func socketsOf(pid int) ([]socket, error) {
	proc := "/proc/" + strconv.Itoa(pid)
	status, err := os.ReadFile(proc + "/status")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no process %d", pid)
	}
	if err != nil {
		return nil, err
	}
	inner := strconv.Itoa(pid)
	for line := range strings.Lines(string(status)) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == "NSpid:" {
			inner = fields[len(fields)-1]
		}
	}
	sockets, err := socketsIn(proc)
	sockets = slices.DeleteFunc(sockets, func(s socket) bool { return strconv.Itoa(s.innerPID) != inner })
	for i := range sockets {
		sockets[i].wantPID = pid
	}
	return sockets, err
}

// dial connects from inside the socket's network namespace.
func (s socket) dial() (conn *net.UnixConn, err error) {
	addr := &net.UnixAddr{Net: "unix", Name: s.name}
	if ns := namespace(s.proc); ns == "" || ns == namespace(self) {
		return net.DialUnix("unix", nil, addr)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so no other goroutine gets the thread
		if err = enter(s.proc); err == nil {
			conn, err = net.DialUnix("unix", nil, addr)
		}
	}()
	<-done
	return conn, err
}

func enter(proc string) error {
	ns, err := os.Open(proc + "/ns/net")
	if errors.Is(err, fs.ErrNotExist) {
		return errGone
	}
	if err == nil {
		defer ns.Close()
		err = unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET)
	}
	if err != nil {
		return fmt.Errorf("it is in another network namespace (%w): run tcpverbs stat there, or as root", err)
	}
	return nil
}
