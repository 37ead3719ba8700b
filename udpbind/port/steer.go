package port

import (
	"os"

	"golang.org/x/sys/unix"
)

// Offsets in a UDP payload, and the attributes of CM MADs that matter here (InfiniBand, volume 1, 12.6).
const (
	atQPN       = 4  // the word that ends in the BTH's destination QP
	atAttribute = 36 // past the BTH, the DETH and 16 bytes of the MAD's header
	atLocalID   = 44
	atRemoteID  = 48

	attrREQ     = 0x10
	attrSIDRREQ = 0x17
	attrSIDRREP = 0x18
)

// steer gives fd's group its program. A packet that is too short for it goes to index 0.
func steer(fd, requests int) error {
	const (
		word   = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		half   = unix.BPF_LD | unix.BPF_H | unix.BPF_ABS
		equals = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		shift  = unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K
		result = unix.BPF_RET | unix.BPF_A
	)
	program := []unix.SockFilter{
		0:  {Code: word, K: atQPN},
		1:  {Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: 1<<24 - 1},
		2:  {Code: equals, K: 1, Jt: 2}, // to 5
		3:  {Code: shift, K: 24 - indexBits},
		4:  {Code: result},
		5:  {Code: half, K: atAttribute},
		6:  {Code: equals, K: attrREQ, Jt: 8},     // to 15
		7:  {Code: equals, K: attrSIDRREQ, Jt: 7}, // to 15
		8:  {Code: equals, K: attrSIDRREP, Jf: 2}, // else to 11
		9:  {Code: word, K: atLocalID},            // which there is the requester's
		10: {Code: unix.BPF_JMP | unix.BPF_JA, K: 1},
		11: {Code: word, K: atRemoteID},
		12: {Code: shift, K: 32 - indexBits},
		13: {Code: equals, K: 0, Jt: 1}, // to 15
		14: {Code: result},
		15: {Code: unix.BPF_RET | unix.BPF_K, K: uint32(requests)},
	}
	return os.NewSyscallError("steering RoCE's packets", unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF,
		&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}))
}
