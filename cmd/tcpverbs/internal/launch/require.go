package launch

import (
	"fmt"
	"os"

	"github.com/tcpverbs/tcpverbs/internal/tally"
)

// An UnusedError is how Require says that its command succeeded without the device.
type UnusedError struct {
	moved, least uint64 // both are 0 if nothing counted
}

func (e UnusedError) Error() string {
	if e.least > 0 {
		return fmt.Sprintf("--require: the command succeeded, but on this host it moved only %d of %d bytes on the device", e.moved, e.least)
	}
	return "--require: the command succeeded, but no process under it on this host moved data on the device"
}

// Advice lists the usual causes, a line at a time.
func (UnusedError) Advice() []string {
	return []string{
		"Its stack may have chosen its own TCP or shared memory: look at UCX_TLS, FI_PROVIDER and OMPI_MCA_pml.",
		"libfabric ignores a device on loopback. Static programs, and those whose environment is cleared, find none.",
		"Not counted are a UD queue pair that talks only to itself, and processes of another user or IPC namespace.",
		`If all ranks run on other hosts, put "tcpverbs run --require" before each rank.`,
	}
}

// Require is Run that also fails unless the program, or a process under it,
// moves data on the device: least bytes or more, in all.
func Require(path string, args []string, vars []Variable, least uint64, stdout *os.File) error {
	traffic, value, err := tally.New(least)
	if err != nil {
		return fmt.Errorf("cannot watch the command with no System V shared memory: %w", err)
	}
	if err := Run(path, args, append(vars, Variable{tally.Variable, value}), stdout); err != nil {
		return err
	}
	if !traffic.Used() {
		return UnusedError{}
	}
	if moved := traffic.Bytes(); moved < least {
		return UnusedError{moved, least}
	}
	return nil
}
