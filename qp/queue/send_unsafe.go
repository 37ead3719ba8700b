package queue

import (
	"math"
	"sort"
	"sync/atomic"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// SendWQE is a request in a send queue. Its scatter-gather list follows it, or else its inline
// data or its binding.
type SendWQE struct {
	ID uint64
	// FreedAt is the head that the CQ must reach before the slot is used again: as on hardware,
	// polling a completion frees the slots up to its own. The poster sets it to Unfinished.
	FreedAt atomic.Uint64

	Addr, Value, Compare uint64 // a datagram has its Dest in these, and in Key
	Key, Imm             uint32
	Total                uint64 // the bytes of the list or the inline data

	Op    verbs.Opcode
	Flags uint8       // verbs.SendFlags
	Count uint8       // of the list's elements
	Class uint8       // the engine's, like MSN
	MSN   framing.MSN // of a request that never leaves: that of the next one that does
}

// Unfinished is the FreedAt of a request that no completion has reported yet.
const Unfinished = math.MaxUint64

const sgeSize = uint32(unsafe.Sizeof(verbs.SGE{}))

func (w *SendWQE) data() unsafe.Pointer { return unsafe.Add(unsafe.Pointer(w), unsafe.Sizeof(*w)) }

// Has reports whether the request has a flag.
func (w *SendWQE) Has(flag verbs.SendFlags) bool { return w.Flags&uint8(flag) != 0 }

// List returns the scatter-gather list.
func (w *SendWQE) List() []verbs.SGE { return unsafe.Slice((*verbs.SGE)(w.data()), w.Count) }

// First returns the first element of a list that has one.
func (w *SendWQE) First() *verbs.SGE { return (*verbs.SGE)(w.data()) }

// Inline returns the inline data of a request that has no list.
func (w *SendWQE) Inline() []byte { return unsafe.Slice((*byte)(w.data()), w.Total) }

// Bind returns the binding of verbs.OpBindMW.
func (w *SendWQE) Bind() *verbs.Bind { return (*verbs.Bind)(w.data()) }

// SRQN returns where an XRC request has its SRQ's number: in a field that its opcode leaves unused.
func (w *SendWQE) SRQN() *uint32 {
	if w.Op == verbs.OpCompareSwap || w.Op == verbs.OpFetchAdd {
		return &w.Imm
	}
	return (*uint32)(unsafe.Pointer(&w.Compare))
}

// Dest returns where a datagram goes.
func (w *SendWQE) Dest() *verbs.Dest { return (*verbs.Dest)(unsafe.Pointer(&w.Addr)) }

// Handle returns the low bits of the number of a datagram's address handle, which C puts after its Dest.
func (w *SendWQE) Handle() uint8 {
	return *(*uint8)(unsafe.Add(unsafe.Pointer(&w.Dest().SGIDIndex), 1))
}

// Send is a send queue. The engine has taken the requests before Tail, and finished those before Head.
type Send struct {
	ring
	cq                   *CQ
	reported, head, tail uint64
}

// Init makes a queue whose completions go to cq. It takes no opcode yet.
func (s *Send) Init(limits verbs.QPCap, maxHeader uint32, cq *CQ) error {
	const line = 64
	room := maxHeader + max(limits.MaxInline, limits.MaxSendSGE*sgeSize, uint32(unsafe.Sizeof(verbs.Bind{})))
	*s = Send{cq: cq, ring: ring{Shared: &WorkRing{MaxSGE: limits.MaxSendSGE, MaxInline: limits.MaxInline, MaxHeader: maxHeader}}}
	err := s.allocate(limits.MaxSendWR, (uint32(unsafe.Sizeof(SendWQE{}))+room+line-1)&^(line-1))
	if err == nil && limits.MaxSendWR == 0 {
		s.At(0).FreedAt.Store(Unfinished)
	}
	return err
}

// At returns the request at a position.
func (s *Send) At(pos uint64) *SendWQE { return (*SendWQE)(s.entry(pos)) }

// Header returns that of verbs.OpTSO, which ends the request's slot. Its length is in Imm, and the MSS in Key.
func (s *Send) Header(w *SendWQE) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(w), s.stride-uint64(w.Imm))), w.Imm)
}

// Claim returns the slot for a post at pos, or nil if the queue is full.
func (s *Send) Claim(pos uint64) *SendWQE {
	if s.At(pos-uint64(s.Shared.Depth)).FreedAt.Load() > s.cq.Shared.Head.Load() {
		return nil
	}
	w := s.At(pos)
	publish(&w.FreedAt, Unfinished)
	return w
}

// Taken returns how many slots are not free.
func (s *Send) Taken() int {
	posted, polled := s.Posted(), s.cq.Shared.Head.Load()
	return sort.Search(int(min(posted, uint64(s.Shared.Depth))), func(i int) bool { return s.At(posted-1-uint64(i)).FreedAt.Load() <= polled })
}

// Head returns the position of the oldest request.
func (s *Send) Head() uint64 { return s.head }

// Tail returns the position after the newest request that the engine has taken.
func (s *Send) Tail() uint64 { return s.tail }

// Len returns how many requests lie between the two.
func (s *Send) Len() int { return int(s.tail - s.head) }

// Front returns the oldest request.
func (s *Send) Front() *SendWQE { return s.At(s.head) }

// Take makes every posted request the engine's, and returns the position of the first new one.
func (s *Send) Take() (first uint64) {
	first, s.tail = s.tail, s.Posted()
	return first
}

// Pop finishes the oldest request, and returns it. It stays as it is until Report.
func (s *Send) Pop() *SendWQE {
	w := s.Front()
	s.head++
	return w
}

// Report ties the slots of the finished requests to the completion that the CQ has reserved.
func (s *Send) Report() { s.freeAt((s.cq.tail + 1) * headStep) }

func (s *Send) freeAt(head uint64) {
	for ; s.reported != s.head; s.reported++ {
		publish(&s.At(s.reported).FreedAt, head)
	}
}

// Reset drops every request, and frees its slot.
func (s *Send) Reset() {
	s.Shared.Takes.Store(0)
	s.Take()
	s.head = s.tail
	s.reported = s.tail - min(s.tail, uint64(s.Shared.Depth))
	s.freeAt(0)
}
