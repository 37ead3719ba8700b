package main

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// errBadMoment means that the program should run on, and be stopped again later.
var errBadMoment = errors.New("the program was never stopped at a moment from which it could be stepped")

// A process is a program whose threads are held.
type process struct {
	pid int
	mem *os.File
	// held gives, for each stopped thread, the signal to deliver when it resumes.
	held map[int]unix.Signal
}

// holdOthers stops every thread but the main one.
func (p *process) holdOthers() error {
	tasks, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", p.pid))
	if err != nil {
		return err
	}
	for _, task := range tasks {
		tid, _ := strconv.Atoi(task.Name())
		if tid == p.pid {
			continue
		}
		var regs unix.PtraceRegs
		if err := interrupt(tid); err != nil {
			return err
		}
		if err := p.await(tid, &regs); err != nil {
			return err
		}
		// Only a call that sleeps is interrupted, and a thread that is awake may hold a lock.
		const firstRestart, lastRestart = 512, 516
		errno := -int64(regs.Rax)
		if int64(regs.Orig_rax) < 0 || errno != int64(unix.EINTR) && (errno < firstRestart || errno > lastRestart) {
			return fmt.Errorf("%w: another thread was awake", errBadMoment)
		}
	}
	return nil
}

// interrupt makes a thread stop, which must then be awaited.
func interrupt(tid int) error {
	err := unix.PtraceSeize(tid)
	if err == nil {
		err = unix.PtraceInterrupt(tid)
	}
	return os.NewSyscallError("ptrace", err)
}

// await waits for a thread to stop, and reads its registers.
func (p *process) await(tid int, regs *unix.PtraceRegs) error {
	var status unix.WaitStatus
	if _, err := unix.Wait4(tid, &status, unix.WALL, nil); err != nil {
		return err
	}
	if !status.Stopped() {
		return errors.New("the program ended while it was being stepped")
	}
	if signal := status.StopSignal(); signal != unix.SIGTRAP {
		p.held[tid] = signal
		return fmt.Errorf("%w: it got the signal %q", errBadMoment, signal)
	}
	p.held[tid] = 0
	return unix.PtraceGetRegs(tid, regs)
}

// release lets the threads run on.
func (p *process) release() {
	for tid, signal := range p.held {
		// It fails only if the thread is gone. The wrapper in x/sys takes no signal.
		_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, uintptr(signal), 0, 0)
	}
}

// word reads 8 bytes, and gives 0 where nothing is mapped.
func (p *process) word(addr uint64) uint64 {
	var b [8]byte
	_, _ = p.mem.ReadAt(b[:], int64(addr))
	return binary.LittleEndian.Uint64(b[:])
}

// A mapping is a stretch of code, and where in which file it comes from.
type mapping struct {
	start, end, offset uint64
	file               string
}

func (m mapping) has(pc uint64) bool { return m.start <= pc && pc < m.end }

// codeOf lists a process's executable mappings.
func codeOf(pid int) ([]mapping, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	var code []mapping
	for line := range strings.Lines(string(maps)) {
		var m mapping
		var access string
		_, scanErr := fmt.Sscanf(line, "%x-%x %s %x", &m.start, &m.end, &access, &m.offset)
		if name := strings.IndexAny(line, "/["); scanErr == nil && name >= 0 && strings.Contains(access, "x") {
			m.file = strings.TrimSpace(line[name:])
			code = append(code, m)
		}
	}
	return code, err
}

// fileMapping finds the first code that comes from a file.
func fileMapping(code []mapping, file string) (mapping, error) {
	at := slices.IndexFunc(code, func(m mapping) bool { return m.file == file })
	if at < 0 {
		return mapping{}, fmt.Errorf("the program has not mapped %s", file)
	}
	return code[at], nil
}

// clockGettime finds that function in the vDSO.
func (p *process) clockGettime(vdso mapping) (uint64, error) {
	image, err := elf.NewFile(io.NewSectionReader(p.mem, int64(vdso.start), int64(vdso.end-vdso.start)))
	if err != nil {
		return 0, err
	}
	symbols, err := image.DynamicSymbols()
	for _, s := range symbols {
		if s.Name == "__vdso_clock_gettime" {
			return vdso.start + s.Value, nil
		}
	}
	return 0, errors.Join(errors.New("the vDSO has no clock_gettime"), err)
}
