// Package segment shares memory between a command of ours and the processes under it.
//
// It is System V shared memory, named in the environment. So it needs no writable folder and no inherited
// descriptor, and is reached from other network, mount, PID and user namespaces.
package segment

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"
)

// A segment starts with a token: on another host, or after the command has ended, its id may be a stranger's.
const tokenSize, nameFormat = 8, "%d:%x"

// New returns zeroed memory and its name. It lasts as long as any process that has it.
func New(size int) (memory []byte, name string, err error) {
	id, err := unix.SysvShmGet(unix.IPC_PRIVATE, tokenSize+size, 0o600)
	if err != nil {
		return nil, "", os.NewSyscallError("shmget", err)
	}
	memory, err = unix.SysvShmAttach(id, 0, 0)
	_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil) // Linux still lets others attach
	if err != nil {
		return nil, "", os.NewSyscallError("shmat", err)
	}
	token := rand.Uint64()
	binary.NativeEndian.PutUint64(memory, token)
	return memory[tokenSize:], fmt.Sprintf(nameFormat, id, token), nil
}

// Attach returns the memory of that name and size, or nil if this process cannot reach it.
func Attach(name string, size int) []byte {
	var id int
	var token uint64
	if _, err := fmt.Sscanf(name, nameFormat, &id, &token); err != nil {
		return nil
	}
	memory, err := unix.SysvShmAttach(id, 0, 0)
	if err != nil {
		return nil
	}
	if len(memory) != tokenSize+size || binary.NativeEndian.Uint64(memory) != token {
		_ = unix.SysvShmDetach(memory) // it has just been attached
		return nil
	}
	return memory[tokenSize:]
}
