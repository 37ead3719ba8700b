package stream

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// server has SRQs, and a QP for each of several senders. On XRC each message names its SRQ.
type server struct {
	t       require.TestingT
	kind    verbs.QPType // of the senders
	room    int          // of a receive
	memory  *node
	srqs    []*qp.RecvQueue
	cq      *queue.CQ
	senders []*node
	later   []bool // each SRQ's Waiters is due another call

	inboxes  []inbox
	messages []message
}

type inbox struct {
	bytes []byte
	srq   int
	done  bool
}

type message struct {
	bytes      []byte
	sender     *node
	srq        int
	done, lost bool
}

func newServer(t require.TestingT, kind verbs.QPType, srqs, senders, room int) *server {
	s := &server{t: t, kind: kind, room: room, memory: newNode(t, verbs.RC, nil), later: make([]bool, srqs)}
	s.cq = s.memory.recvs
	domain, err := qp.NewXRCDomain(s.memory.sends)
	require.NoError(t, err)
	for i := range srqs {
		srq, err := qp.NewShared(s.memory.domain, verbs.SRQAttr{MaxWR: 1024, MaxSGE: 3}, nil)
		require.NoError(t, err)
		s.srqs = append(s.srqs, srq)
		domain.Add(uint32(i), qp.XRCQueue{SRQ: srq, CQ: s.cq})
	}
	for i := range senders {
		config := qp.Config{Num: uint32(i), Type: verbs.RC, SRQ: s.srqs[0], RecvCQ: s.cq, Domain: s.memory.domain}
		if kind == verbs.XRCSend {
			config = qp.Config{Num: uint32(i), Type: verbs.XRCRecv, XRCD: domain, Domain: new(mem.Table).NewDomain(nil)}
		}
		a, b := newNode(t, kind, nil), newNodeWith(t, config)
		b.climb(config.Type, nil)
		a.peer, b.peer, s.senders = b, a, append(s.senders, a)
	}
	return s
}

func (s *server) send(from *node, srq, size int) {
	id := len(s.messages)
	s.messages = append(s.messages, message{bytes: noise(size, id), sender: from, srq: srq})
	_, sge := from.register(slices.Clone(s.messages[id].bytes))
	from.post(verbs.SendWR{Opcode: verbs.OpSendImm, Imm: uint32(id), SRQN: uint32(srq), SGList: []verbs.SGE{sge}})
}

// offer posts a receive of so many elements.
func (s *server) offer(srq, elements int) {
	in := inbox{bytes: bytes.Repeat([]byte{poison}, s.room), srq: srq}
	_, sge := s.memory.register(in.bytes)
	list := []verbs.SGE{sge}
	if elements > 1 {
		list = split(sge, uint32(elements*s.room/7))
	}
	_, ring, err := s.srqs[srq].Post([]verbs.RecvWR{{ID: uint64(len(s.inboxes)), SGList: list}})
	require.NoError(s.t, err)
	s.inboxes = append(s.inboxes, in)
	if ring {
		s.wake(srq, false)
	}
}

func (s *server) wake(srq int, again bool) {
	owners, later := s.srqs[srq].Waiters(again)
	s.later[srq] = later || s.later[srq] && !again
	for _, owner := range owners {
		owner.(*node).qp.Replenished()
	}
}

// reset starts a sender afresh, whatever it was doing. Its target is reset too, or else only hears of it.
func (s *server) reset(n *node, both bool) {
	s.poll()
	for i := range s.messages {
		s.messages[i].lost = s.messages[i].lost || s.messages[i].sender == n
	}
	n.qp.Reset()
	n.climb(s.kind, nil)
	if to := n.peer; both {
		to.qp.Reset()
		to.climb(to.qp.Stats().Type, nil)
	} else {
		to.stream.Restart()
	}
	n.reconnect()
}

// poll checks that each completed receive holds its own message.
func (s *server) poll() {
	for _, wc := range drain(s.cq) {
		require.Equal(s.t, verbs.Success, wc.Status)
		in, m := &s.inboxes[wc.ID], &s.messages[wc.Imm]
		require.False(s.t, in.done || m.done, "receive %d or message %d came twice", wc.ID, wc.Imm)
		require.Equal(s.t, m.srq, in.srq)
		require.True(s.t, bytes.Equal(m.bytes, in.bytes[:wc.ByteLen]), "receive %d does not hold message %d", wc.ID, wc.Imm)
		in.done, m.done = true, true
		clear(in.bytes)
	}
}

func (s *server) run() {
	for _, n := range s.senders {
		n.run(1<<30, 1<<20)
	}
	s.poll()
}

// TestSharedQueues has several senders share SRQs whose receives have several elements, by RC and by XRC.
func TestSharedQueues(t *testing.T) {
	for range 10 {
		rapid.Check(t, simulateShared)
	}
}

func simulateShared(t *rapid.T) {
	const room, senders = 3000, 3
	kind, srqs := verbs.RC, 1
	if rapid.IntRange(0, 3).Draw(t, "XRC") > 0 {
		kind, srqs = verbs.XRCSend, 2
	}
	s := newServer(t, kind, srqs, senders, room)
	amount := rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(0, room))
	for range rapid.IntRange(50, 400).Draw(t, "steps") {
		n, srq := s.senders[rapid.IntRange(0, senders-1).Draw(t, "sender")], rapid.IntRange(0, srqs-1).Draw(t, "SRQ")
		switch action := rapid.Uint64().Draw(t, "action") * 0x9E3779B97F4A7C15 >> 32 % 100; {
		case action < 18:
			s.send(n, srq, amount.Draw(t, "size"))
		case action < 32:
			s.offer(srq, 1+int(action%3))
		case action < 70:
			n.transmit(amount.Draw(t, "bytes"), room/2)
			n.deliver(amount.Draw(t, "bytes"), false)
		case action < 82:
			n.peer.transmit(room, room)
			n.peer.deliver(room, false)
		case action < 86:
			n.expire()
		case action < 89:
			n.reconnect()
		case action < 95:
			s.reset(n, action%2 == 0)
		case action < 97 && s.later[srq]:
			s.wake(srq, true)
		default:
			s.poll()
		}
	}
	// No sender's timer fires. A target whose sender was reset may keep one receive.
	for i := range (len(s.messages) + senders) * srqs {
		s.offer(i%srqs, 2)
	}
	for range len(s.messages) + 1 {
		s.run()
	}
	for id, m := range s.messages {
		require.True(t, m.done || m.lost, "message %d never came", id)
	}
	left := 0
	for _, n := range s.senders {
		n.peer.qp.Reset()
	}
	for _, in := range s.inboxes {
		if !in.done {
			left++
		} else {
			require.Equal(t, make([]byte, room), in.bytes, "a receive changed after its completion")
		}
	}
	for _, srq := range s.srqs {
		left -= srq.Len()
	}
	require.Zero(t, left, "receives were lost")
}

func (s *server) carried() (bytes int) {
	for _, n := range s.senders {
		bytes, n.carried = bytes+n.carried, 0
	}
	return bytes
}

func TestSendersThatWaitForAnSRQCostLittle(t *testing.T) {
	const senders, size = 50, 200 << 10
	s := newServer(t, verbs.RC, 1, senders, size)
	for _, n := range s.senders {
		s.send(n, 0, size)
	}
	s.run()
	s.carried()
	for range 20 {
		for _, n := range s.senders {
			n.expire()
		}
		s.run()
	}
	assert.Less(t, s.carried(), senders*size/5, "bytes of 20 retries")
	assert.Greater(t, s.senders[0].now.Seconds(), 10.0)
	for range senders {
		s.offer(0, 1)
		s.run()
		s.run()
	}
	assert.False(t, slices.ContainsFunc(s.messages, func(m message) bool { return !m.done }))
	assert.Less(t, s.carried(), senders*size*11/10, "bytes to serve them")
}

func TestASenderThatNeverComesForItsReceiveHoldsNobodyUp(t *testing.T) {
	s := newServer(t, verbs.RC, 1, 2, 8)
	for _, n := range s.senders {
		s.send(n, 0, 8)
	}
	s.run()
	s.senders = s.senders[1:] // the first in line has stopped
	s.offer(0, 1)
	s.run()
	require.False(t, s.messages[1].done)
	require.True(t, s.later[0])
	s.wake(0, true)
	s.run()
	assert.True(t, s.messages[1].done)
}
