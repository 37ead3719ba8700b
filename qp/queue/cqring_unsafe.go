package queue

import (
	"encoding/binary"
	"math/bits"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// CQE is a completion: a struct ibv_wc, and what an extended CQ adds.
type CQE struct {
	ID                         uint64
	Status, Opcode, _, ByteLen uint32
	Imm                        [4]byte // big-endian; or an invalidated key, in the host's order
	QPN, SrcQPN, Flags         uint32
	_, SLID                    uint16
	SL                         uint8
	_                          [3]byte
	Timestamp                  time.Duration
	FlowTag                    uint32
	VLAN, _                    uint16
}

// SetImm gives the completion an immediate.
func (e *CQE) SetImm(imm uint32) {
	e.Flags |= uint32(verbs.WCWithImm)
	binary.BigEndian.PutUint32(e.Imm[:], imm)
}

// SetInvalidated names the key that the completion's message invalidated.
func (e *CQE) SetInvalidated(key uint32) {
	e.Flags |= uint32(verbs.WCWithInv)
	binary.NativeEndian.PutUint32(e.Imm[:], key)
}

// read may race with the engine, and then Poll discards what it read.
//
//go:norace
func (e *CQE) read(wc *verbs.WC) {
	wc.ID, wc.Status, wc.Opcode, wc.Flags = e.ID, verbs.Status(e.Status), verbs.WCOpcode(e.Opcode), verbs.WCFlags(e.Flags)
	wc.SLID, wc.ByteLen, wc.QPN, wc.SrcQPN, wc.Timestamp = e.SLID, e.ByteLen, e.QPN, e.SrcQPN, e.Timestamp
	wc.FlowTag, wc.VLAN = e.FlowTag, e.VLAN
	imm := e.Imm
	wc.Imm, wc.InvalidatedRKey = binary.BigEndian.Uint32(imm[:]), 0
	if wc.Flags&verbs.WCWithInv != 0 {
		wc.Imm, wc.InvalidatedRKey = 0, binary.NativeEndian.Uint32(imm[:])
	}
}

// CompletionRing is what a CQ's pollers and the engine share.
//
// A poller reads Head, Tail and Entries in that order, copies entries out, and has them if it can
// then swap Head for their end. So any number may poll, and none can hold the engine up.
type CompletionRing struct {
	// Head is headStep times the oldest entry's position. It is odd while the engine moves entries.
	Head atomic.Uint64
	Tail atomic.Uint64
	// Entries is their address, plus the binary logarithm of their number.
	Entries atomic.Uintptr
}

const headStep, cqeSize = 2, unsafe.Sizeof(CQE{})

// grow moves the entries to a ring of twice the size: programs ask for far larger CQs than
// they fill. A poller may still be reading the old one, which is kept.
func (q *CQ) grow() {
	const least = 16
	old := q.entries
	q.entries, q.outgrown = make([]CQE, max(least, 2*len(old))), append(q.outgrown, old)
	for pos := q.head(); pos != q.tail; pos++ {
		*q.at(pos) = old[pos&uint64(len(old)-1)]
	}
	// The allocator aligns an array whose size is a power of two to at least a CQE's size.
	q.Shared.Entries.Store(uintptr(unsafe.Pointer(&q.entries[0])) + uintptr(bits.TrailingZeros(uint(len(q.entries)))))
}

// Poll moves completions into dst, oldest first. It needs no lock.
func (q *CQ) Poll(dst []verbs.WC) int {
	for r := q.Shared; ; {
		head := r.Head.Load()
		if head%headStep != 0 { // for as long as a Purge takes
			runtime.Gosched()
			continue
		}
		n := min(len(dst), int(r.Tail.Load()-head/headStep))
		if n <= 0 {
			return 0
		}
		entries := r.Entries.Load()
		base, mask := entries&^(cqeSize-1), uint64(1)<<(entries%cqeSize)-1
		for i := range n {
			at := base + uintptr((head/headStep+uint64(i))&mask)*cqeSize
			(*(**CQE)(unsafe.Pointer(&at))).read(&dst[i])
		}
		if r.Head.CompareAndSwap(head, head+uint64(n)*headStep) {
			return n
		}
	}
}
