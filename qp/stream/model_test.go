package stream

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const poison = 0xDD

// program is one direction's requests, and what a flawless NIC would make of them.
type program struct {
	*node
	memory []byte // at the peer
	target verbs.SGE
	states [][]byte // of memory: at first, and after each request

	ops      []*op
	messages []*op // those that take a receive
	inboxes  [][]byte
	finished int    // ops before this have completed
	received int    // likewise messages
	failed   bool   // an op has completed in error
	first    uint64 // its first MSN
	flushed  int    // receives that have
	unfenced bool   // a long read has been posted since the last fence
}

type op struct {
	wr     verbs.SendWR
	buf    []byte
	want   []byte // its payload, or its result
	region *mem.Region
	badKey bool // its rkey is wrong
	closed bool // its region is, and buf holds poison
}

func newProgram(n *node, size int) *program {
	p := &program{node: n, memory: noise(size, 0), first: n.peer.qp.Responder.Count()}
	_, p.target = n.peer.register(p.memory)
	p.states = [][]byte{slices.Clone(p.memory)}
	return p
}

func noise(size, seed int) []byte {
	p := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(p)
	return p
}

// split cuts an element in three, at up to cut bytes from each end.
func split(sge verbs.SGE, cut uint32) []verbs.SGE {
	cut = min(cut, sge.Length/2)
	return []verbs.SGE{
		{Addr: sge.Addr, Length: cut, LKey: sge.LKey},
		{Addr: sge.Addr + uint64(cut), Length: sge.Length - 2*cut, LKey: sge.LKey},
		{Addr: sge.Addr + uint64(sge.Length-cut), Length: cut, LKey: sge.LKey},
	}
}

// issue posts a request, and carries it out on the model.
func (p *program) issue(code verbs.Opcode, offset, size int, flags verbs.SendFlags, badKey bool) {
	atomic := code == verbs.OpFetchAdd || code == verbs.OpCompareSwap
	if atomic {
		offset, size = offset%4*8, 8
	}
	size = min(size, len(p.memory)-offset)
	id := len(p.ops)
	o := &op{buf: noise(size, id+1), badKey: badKey && size > 0 && code != verbs.OpSend && code != verbs.OpSendImm}
	var sge verbs.SGE
	o.region, sge = p.register(o.buf)
	if code != verbs.OpRead && p.unfenced { // or else the read might see this request
		flags, p.unfenced = flags|verbs.SendFence, false
	}
	o.wr = verbs.SendWR{
		ID: uint64(id), Opcode: code, Flags: flags, SGList: split(sge, uint32(id%11)),
		RemoteAddr: p.target.Addr + uint64(offset), RKey: p.target.LKey, Imm: uint32(id), CompareAdd: uint64(id + 1), Swap: uint64(id) << 20,
	}
	if o.badKey {
		o.wr.RKey ^= 0x100
	}
	state := slices.Clone(p.states[id])
	at := state[offset:][:size]
	o.want = slices.Clone(o.buf)
	switch {
	case code == verbs.OpRead:
		o.want, p.unfenced = slices.Clone(at), p.unfenced || size > qp.CopyLimit
	case atomic:
		o.want = slices.Clone(at)
		value := binary.NativeEndian.Uint64(at) + o.wr.CompareAdd
		if code == verbs.OpCompareSwap {
			value, o.wr.CompareAdd = o.wr.Swap, binary.NativeEndian.Uint64(at)
		}
		binary.NativeEndian.PutUint64(at, value)
	case code == verbs.OpWrite, code == verbs.OpWriteImm:
		copy(at, o.buf)
	}
	if code == verbs.OpSend || code == verbs.OpSendImm || code == verbs.OpWriteImm {
		p.messages = append(p.messages, o)
	}
	p.ops, p.states = append(p.ops, o), append(p.states, state)
	p.post(o.wr)
}

// offer posts a receive at the peer.
func (p *program) offer() {
	inbox := make([]byte, len(p.memory))
	_, sge := p.peer.register(inbox)
	if id := uint64(len(p.inboxes)); id%4 == 3 {
		p.peer.receive(id, split(sge, 5)...)
	} else {
		p.peer.receive(id, sge)
	}
	p.inboxes = append(p.inboxes, inbox)
}

// deregister closes the region of an unfinished request, and reuses its memory.
func (p *program) deregister(o *op) {
	if !o.closed {
		span, _ := o.region.Describe()
		require.NoError(p.t, o.region.Close())
		p.finishCopies(1 << 30)
		for _, s := range p.sockets() {
			if s.out.MayBorrow(&span) {
				s.out.Detach()
			}
		}
		o.closed = true
		copy(o.buf, bytes.Repeat([]byte{poison}, len(o.buf)))
	}
}

// poll checks the completions that have come.
func (p *program) poll() {
	for _, wc := range drain(p.sends) {
		require.GreaterOrEqual(p.t, int(wc.ID), p.finished, "a request completed twice, or out of order")
		for ; p.finished < int(wc.ID); p.finished++ {
			require.False(p.t, p.failed || p.ops[p.finished].wr.Flags&verbs.SendSignaled != 0, "request %d has no completion", p.finished)
			p.succeeded(p.ops[p.finished])
		}
		o := p.ops[p.finished]
		p.finished++
		switch {
		case p.failed:
			require.Equal(p.t, verbs.WRFlushErr, wc.Status)
		case wc.Status == verbs.Success:
			require.NotZero(p.t, o.wr.Flags&verbs.SendSignaled)
			p.succeeded(o)
		default:
			allowed := map[verbs.Status]bool{verbs.RemAccessErr: o.badKey, verbs.LocProtErr: o.closed, verbs.RetryExcErr: p.peer.ended, verbs.WRFlushErr: true}
			require.True(p.t, allowed[wc.Status], "request %d failed with %v", wc.ID, wc.Status)
			p.failed = true
		}
	}
	for _, wc := range drain(p.peer.recvs) {
		require.EqualValues(p.t, p.received+p.flushed, wc.ID)
		if wc.Status != verbs.Success || p.flushed > 0 {
			require.True(p.t, p.peer.ended && wc.Status != verbs.Success)
			p.flushed++
			continue
		}
		o := p.messages[p.received]
		require.EqualValues(p.t, len(o.want), wc.ByteLen)
		require.True(p.t, o.wr.Opcode == verbs.OpSend || wc.Imm == o.wr.Imm)
		require.True(p.t, o.wr.Opcode == verbs.OpWriteImm || bytes.Equal(o.want, p.inboxes[wc.ID][:wc.ByteLen]), "message %d is wrong", o.wr.ID)
		p.received++
	}
}

func (p *program) carriedOut() int {
	r := &p.peer.qp.Responder
	return int(r.Count()-p.first) - r.Lag()
}

func (p *program) succeeded(o *op) {
	require.False(p.t, o.badKey, "request %d passed with a wrong key", o.wr.ID)
	require.True(p.t, o.closed || bytes.Equal(o.want, o.buf), "%v %d has the wrong data", o.wr.Opcode, o.wr.ID)
	require.GreaterOrEqual(p.t, p.carriedOut(), int(o.wr.ID)+1, "request %d completed before it was carried out", o.wr.ID)
}

// conclude checks the end of a run, when all is quiet.
func (p *program) conclude() {
	p.poll()
	require.Equal(p.t, len(p.ops), p.finished, "requests never completed")
	for _, o := range p.ops {
		require.True(p.t, !o.closed || bytes.Count(o.buf, []byte{poison}) == len(o.buf), "request %d wrote to a closed region", o.wr.ID)
	}
	done := p.carriedOut()
	if !p.ended && !p.peer.ended {
		require.Equal(p.t, len(p.messages), p.received)
		require.False(p.t, p.failed)
	} else if p.peer.ended {
		require.Equal(p.t, len(p.inboxes), p.received+p.flushed, "receives were lost")
	}
	// Each request has happened once, but for those that the end may have cut short.
	cut := p.states[done:min(done+2, len(p.states))]
	if len(p.peer.engines) > 0 {
		cut = p.states[done:]
	}
	for i, b := range p.memory {
		if !slices.ContainsFunc(cut, func(state []byte) bool { return state[i] == b }) {
			require.Failf(p.t, "wrong memory", "byte %d, after %d requests", i, done)
		}
	}
}
