package secure

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// piped holds the keys that came from pipes, by path. A pipe gives its bytes
// once, and a program may open any number of devices.
var piped struct {
	sync.Mutex
	keys map[string]pipedKey
}

type pipedKey struct {
	key  *Key
	pipe os.FileInfo
}

func isPipe(info os.FileInfo) bool { return info.Mode()&os.ModeNamedPipe != 0 }

func loadPipe(path string, pipe os.FileInfo) (*Key, error) {
	piped.Lock()
	defer piped.Unlock()
	if had, ok := piped.keys[path]; ok && os.SameFile(had.pipe, pipe) {
		return had.key, nil
	}
	key, err := read(path, errDrained)
	if err != nil {
		return nil, err
	}
	if piped.keys == nil {
		piped.keys = map[string]pipedKey{}
	}
	piped.keys[path] = pipedKey{key, pipe}
	return key, nil
}

// Share returns a path at which any number of this user's processes can load the
// key of path. That is path itself, unless it is a pipe. Then the key moves to a
// file in memory, which lasts as long as this process, across exec.
func Share(path string) (string, error) {
	if info, err := os.Stat(path); err != nil || !isPipe(info) {
		return path, nil // whoever loads it reports a fault
	}
	key, err := Load(path)
	if err != nil {
		return "", err
	}
	shared, err := key.inMemory()
	if err != nil {
		return "", fmt.Errorf("cannot pass on the key of the pipe %s, so put it in a file: %w", path, err)
	}
	return shared, nil
}

func (k *Key) inMemory() (string, error) {
	// Scripts redirect the numbers below 10 as they please, and shells use the next.
	const lowest = 64
	pid, err := os.Readlink("/proc/self") // a child may close the descriptor, so it uses ours
	if err != nil {
		return "", err
	}
	fd, err := unix.MemfdCreate("tcpverbs-key", unix.MFD_CLOEXEC)
	if err != nil {
		return "", os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "the file in memory")
	defer f.Close()
	if err := f.Chmod(0o600); err != nil {
		return "", err
	}
	if err := k.writeTo(f); err != nil {
		return "", err
	}
	kept, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD, lowest)
	return fmt.Sprintf("/proc/%s/fd/%d", pid, kept), os.NewSyscallError("fcntl", err)
}
