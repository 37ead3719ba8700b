package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A message is the path from a poll that returned a receive to the next.
type message struct {
	pcs        []uint64
	syscalls   []uint64
	emptyPolls int
}

// libibverbs' ABI. A CQ starts with a pointer to its context.
const (
	contextPollCQ = 96 // offsetof(struct ibv_context, ops.poll_cq)
	wcSize        = 48
	wcOpcode      = 12
	wcRecv        = 1 << 7
)

// The instructions that matter, as little-endian words.
const opSyscall, opRdtsc, opRdtscp = 0x050f, 0x310f, 0xf9010f

// A stepper steps the main thread of a held process.
type stepper struct {
	*process
	regs          unix.PtraceRegs
	clock         clock
	program, vdso mapping
	gettime       uint64
	opcodes       map[uint64]uint64
	current       message
}

// trace holds a process, steps it through n messages, and lets it go.
func trace(pid int, began reading, n int) ([]message, error) {
	mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer mem.Close()
	s := stepper{process: &process{pid, mem, map[int]unix.Signal{}}, opcodes: map[uint64]uint64{}}
	defer s.release()
	if err := s.findCode(); err != nil {
		return nil, err
	}
	var stopped reading
	if err := onCPU(*from, func() (err error) { stopped, err = s.hold(); return err }); err != nil {
		return nil, err
	}
	s.clock = newClock(began, stopped)
	if err := unix.PtraceGetRegs(pid, &s.regs); err != nil {
		return nil, err
	}
	if s.vdso.has(s.regs.Rip) {
		return nil, fmt.Errorf("%w: it was reading the clock", errBadMoment)
	}
	messages := make([]message, n)
	for i := range messages {
		if err := s.untilReceive(); err != nil {
			return nil, err
		}
		messages[i], s.current = s.current, message{}
	}
	return messages, nil
}

// onCPU calls f on that CPU, unless it is negative.
func onCPU(cpu int, f func() error) error {
	if cpu < 0 {
		return f()
	}
	var usual, there unix.CPUSet
	there.Set(cpu)
	if err := errors.Join(unix.SchedGetaffinity(0, &usual), unix.SchedSetaffinity(0, &there)); err != nil {
		return err
	}
	return errors.Join(f(), unix.SchedSetaffinity(0, &usual))
}

func (s *stepper) findCode() error {
	code, err := codeOf(s.pid)
	if err != nil {
		return err
	}
	exe, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", s.pid))
	if err != nil {
		return err
	}
	if s.program, err = fileMapping(code, exe); err != nil {
		return err
	}
	if s.vdso, err = fileMapping(code, "[vdso]"); err != nil {
		return err
	}
	s.gettime, err = s.clockGettime(s.vdso)
	return err
}

// untilReceive steps until a call of ibv_poll_cq has returned a receive.
func (s *stepper) untilReceive() error {
	for {
		wasInProgram := s.program.has(s.regs.Rip)
		if err := s.advance(); err != nil {
			return err
		}
		if !wasInProgram || s.program.has(s.regs.Rip) || s.word(s.word(s.regs.Rdi)+contextPollCQ) != s.regs.Rip {
			continue
		}
		for wc, back := s.regs.Rdx, s.word(s.regs.Rsp); ; {
			if err := s.advance(); err != nil {
				return err
			}
			if s.regs.Rip == back {
				if s.polled(wc) {
					return nil
				}
				break
			}
		}
	}
}

// polled notes the result of a poll that has just returned, and reports whether it has a receive.
func (s *stepper) polled(wc uint64) bool {
	n := int32(s.regs.Rax)
	if n == 0 {
		s.current.emptyPolls++
	}
	for i := range n {
		if s.word(wc+uint64(i)*wcSize+wcOpcode)&wcRecv != 0 {
			return true
		}
	}
	return false
}

// advance runs one instruction, or the whole of a call of the vDSO's clock_gettime.
func (s *stepper) advance() error {
	const tooLong = 200_000
	if len(s.current.pcs) > tooLong {
		return fmt.Errorf("%w: it polled no message in %d instructions", errBadMoment, tooLong)
	}
	if s.regs.Rip == s.gettime {
		return s.readClock()
	}
	// A string instruction traps at each repeat.
	pc := s.regs.Rip
	s.current.pcs = append(s.current.pcs, pc)
	s.clock.elapsed += instructionTime
	for s.regs.Rip == pc {
		if err := s.step(); err != nil {
			return err
		}
	}
	return nil
}

// readClock steps through clock_gettime, and replaces its answer. It starts again whenever the
// kernel's tick falls inside it, which at full speed is rare, so its instructions count once each.
func (s *stepper) readClock() error {
	id, answer, first := uint32(s.regs.Rdi), s.regs.Rsi, len(s.current.pcs)
	for s.vdso.has(s.regs.Rip) {
		if !slices.Contains(s.current.pcs[first:], s.regs.Rip) {
			s.current.pcs = append(s.current.pcs, s.regs.Rip)
			s.clock.elapsed += instructionTime
		}
		if err := s.step(); err != nil {
			return err
		}
	}
	if now, ok := s.clock.gettime(id); ok {
		return binary.Write(io.NewOffsetWriter(s.mem, int64(answer)), binary.LittleEndian, now)
	}
	return nil
}

func (s *stepper) step() error {
	pc := s.regs.Rip
	op, known := s.opcodes[pc]
	if !known {
		op = s.word(pc)
		s.opcodes[pc] = op
	}
	if uint16(op) == opSyscall {
		const futexCommand, futexWait, futexWaitBitset = 0x7f, 0, 9
		if command := s.regs.Rsi & futexCommand; s.regs.Rax == unix.SYS_FUTEX && (command == futexWait || command == futexWaitBitset) {
			return fmt.Errorf("%w: it waited for another thread", errBadMoment)
		}
		s.current.syscalls = append(s.current.syscalls, s.regs.Rax)
		s.clock.elapsed += syscallTime
	}
	if err := unix.PtraceSingleStep(s.pid); err != nil {
		return err
	}
	if err := s.await(s.pid, &s.regs); err != nil {
		return err
	}
	if (uint16(op) == opRdtsc || op&0xffffff == opRdtscp) && !s.vdso.has(pc) {
		tsc := s.clock.tsc()
		s.regs.Rax, s.regs.Rdx = uint64(uint32(tsc)), tsc>>32
		return unix.PtraceSetRegs(s.pid, &s.regs)
	}
	return nil
}
