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
	process
	regs          unix.PtraceRegs
	clock         *clock
	program, vdso mapping
	gettime       uint64
	opcodes       map[uint64]uint64
	// atPoll is set when the next instruction is the first of ibv_poll_cq.
	atPoll   bool
	current  message
	messages []message
}

// trace holds two processes, steps them until the first has had n messages, and lets them go.
func trace(pid, peer int, began reading, n int) ([]message, error) {
	var shared clock
	var ends [2]*stepper
	for i, pid := range []int{pid, peer} {
		mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		defer mem.Close()
		ends[i] = &stepper{process: process{pid, mem, map[int]unix.Signal{}}, clock: &shared, opcodes: map[uint64]uint64{}}
		defer ends[i].release()
		if err := ends[i].findCode(); err != nil {
			return nil, err
		}
	}
	stopped, err := hold(ends[0], ends[1])
	if err != nil {
		return nil, err
	}
	// A step costs several times more on another CPU than the tracer's.
	var ours, theirs unix.CPUSet
	err = errors.Join(unix.SchedGetaffinity(0, &ours), unix.SchedGetaffinity(peer, &theirs), unix.SchedSetaffinity(peer, &ours))
	defer func() { _ = unix.SchedSetaffinity(peer, &theirs) }()

	shared = newClock(began, stopped)
	for turn := 0; err == nil && len(ends[0].messages) < n; turn++ {
		err = ends[turn%2].turn()
	}
	return ends[0].messages, err
}

// hold stops the main threads last and together, and returns the time at which it did.
func hold(a, b *stepper) (reading, error) {
	if err := errors.Join(a.holdOthers(), b.holdOthers()); err != nil {
		return reading{}, err
	}
	if err := errors.Join(interrupt(a.pid), interrupt(b.pid)); err != nil {
		return reading{}, err
	}
	stopped := readClocks()
	err := errors.Join(a.await(a.pid, &a.regs), b.await(b.pid, &b.regs))
	if err == nil && (a.vdso.has(a.regs.Rip) || b.vdso.has(b.regs.Rip)) {
		err = fmt.Errorf("%w: it was reading the clock", errBadMoment)
	}
	return stopped, err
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

// turn steps until the thread is about to poll, and either has answered a message or has just
// polled in vain.
func (s *stepper) turn() error {
	for atReceive := -1; ; {
		if err := s.untilPoll(); err != nil {
			return err
		}
		now, err := segments(s.pid)
		if err != nil || atReceive >= 0 && now > atReceive {
			return err
		}
		n, received, err := s.poll()
		if err != nil {
			return err
		}
		if n == 0 {
			s.current.emptyPolls++
			return s.untilPoll()
		}
		if received {
			s.messages, s.current = append(s.messages, s.current), message{}
			if atReceive, err = segments(s.pid); err != nil {
				return err
			}
		}
	}
}

// untilPoll steps until the program has called ibv_poll_cq.
func (s *stepper) untilPoll() error {
	for !s.atPoll {
		wasInProgram := s.program.has(s.regs.Rip)
		if err := s.advance(); err != nil {
			return err
		}
		s.atPoll = wasInProgram && !s.program.has(s.regs.Rip) && s.word(s.word(s.regs.Rdi)+contextPollCQ) == s.regs.Rip
	}
	return nil
}

// poll steps through that call, and gives its result and whether a receive is among them.
func (s *stepper) poll() (n int32, received bool, err error) {
	s.atPoll = false
	wc, back := s.regs.Rdx, s.word(s.regs.Rsp)
	for s.regs.Rip != back {
		if err := s.advance(); err != nil {
			return 0, false, err
		}
	}
	n = int32(s.regs.Rax)
	for i := range n {
		received = received || s.word(wc+uint64(i)*wcSize+wcOpcode)&wcRecv != 0
	}
	return n, received, nil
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
