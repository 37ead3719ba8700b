package ports

import (
	"hash/fnv"
	"os"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// namespaceFile is the one file that all the processes of a network namespace
// share, whatever their users and mounts.
const namespaceFile = "/proc/thread-self/ns/net"

// lockTable holds any number of claims' names on one descriptor. Each is a lock on
// one byte of namespaceFile, which the kernel frees when the process ends. Such
// locks are shared, so a name is first won as a socket's and only then moved here.
type lockTable struct {
	fd    int           // open while there are marks
	marks map[int64]int // how many claims hold each byte
}

// markOf returns a name's byte. Names that differ only in their ports lie side
// by side, where the kernel keeps a run of them as one lock.
func markOf(n name) int64 {
	port := n.port
	n.port = 0
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(n.String())) // it never fails
	return int64(hash.Sum64()>>18<<16) | int64(port)
}

func openNamespace() (int, error) {
	fd, err := fds.Open(func() (int, error) { return unix.Open(namespaceFile, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: namespaceFile, Err: err}
	}
	return fd, nil
}

func lockByte(fd, command int, kind int16, at int64) (result int16, err error) {
	lock := unix.Flock_t{Type: kind, Start: at, Len: 1}
	err = unix.FcntlFlock(uintptr(fd), command, &lock)
	return lock.Type, err
}

func (l *lockTable) add(n name) (err error) {
	if l.marks == nil {
		if l.fd, err = openNamespace(); err != nil {
			return err
		}
		l.marks = map[int64]int{}
	}
	defer l.closeIfEmpty()
	at := markOf(n)
	if _, err = lockByte(l.fd, unix.F_OFD_SETLK, unix.F_RDLCK, at); err == nil {
		l.marks[at]++
	}
	return err
}

func (l *lockTable) remove(n name) {
	at := markOf(n)
	l.marks[at]--
	if l.marks[at] == 0 {
		delete(l.marks, at)
		_, _ = lockByte(l.fd, unix.F_OFD_SETLK, unix.F_UNLCK, at) // at worst the port stays taken
		l.closeIfEmpty()
	}
}

func (l *lockTable) closeIfEmpty() {
	if len(l.marks) == 0 {
		_ = fds.Close(l.fd) // nothing was written
		l.marks = nil
	}
}

// anyMarked reports whether any process's lock table has one of the names. Where
// the file cannot be opened or locked, nobody keeps a lock table.
func anyMarked(names []name) bool {
	fd, err := openNamespace() // a descriptor does not see its own locks
	if err != nil {
		return false
	}
	defer fds.Close(fd)
	for _, n := range names {
		if kind, err := lockByte(fd, unix.F_OFD_GETLK, unix.F_WRLCK, markOf(n)); err == nil && kind != unix.F_UNLCK {
			return true
		}
	}
	return false
}
