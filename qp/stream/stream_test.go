package stream

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/link"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestRNRRetriesAreCountedInTimerWaits(t *testing.T) {
	a, b := newWorld(t, 0, func(attr *verbs.QPAttr) { attr.RNRRetry, attr.MinRNRTimer = 2, 20 })
	a.post(verbs.SendWR{Opcode: verbs.OpSend})
	var waits []time.Duration
	for a.run(100, 100); a.sends.Len() == 0 && len(waits) < 10; a.run(100, 100) {
		waits = append(waits, a.expire())
	}
	assert.Equal(t, []time.Duration{10240 * time.Microsecond, 10240 * time.Microsecond, 50 * time.Millisecond}, waits)
	assert.Equal(t, verbs.RNRRetryExcErr, drain(a.sends)[0].Status)
	assert.Equal(t, verbs.StateRTS, b.qp.State())
}

// fio's rdma engine asks for no retries, and empties its CQ before it posts again.
func TestReceiverThatIsOnlyJustLateNeedsNoRetries(t *testing.T) {
	a, b := newWorld(t, 0, func(attr *verbs.QPAttr) { attr.RNRRetry = 0 })
	for range 3 {
		a.post(verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled})
		a.run(100, 100)
		require.Empty(t, drain(a.sends))
		b.receive(0)
		a.run(100, 100)
		assert.Equal(t, verbs.Success, drain(a.sends)[0].Status)
	}
}

func TestReceiveAfterStopWaitingMakesMessagesWaitAgain(t *testing.T) {
	n := newNode(t, verbs.UC, nil)
	_, sge := n.register(make([]byte, 8))
	n.qp.Responder.StopWaiting()
	require.True(t, n.receive(1), "the QP must hear of this one")
	require.False(t, n.receive(2, sge))

	send := (&framing.Header{Opcode: framing.OpSendOnly}).Append(nil)
	taken, err := n.stream.Receive(bytes.Repeat(send, 3))
	require.NoError(t, err)
	assert.Equal(t, 2*len(send), taken)
}

func TestOnlySignalledRequestsHurryTheAcknowledgement(t *testing.T) {
	a, b := newWorld(t, 0, nil)
	for flags, want := range []link.Urgency{0: link.LazyAck, verbs.SendSignaled: link.WantedAck} {
		if want != link.Nothing {
			a.post(verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendFlags(flags)})
			a.transmit(1000, 1000)
			a.deliver(1000, false)
			assert.Equal(t, want, b.stream.Urgency())
		}
	}
}

func TestHalfOfTheFullestQueueIsOnTheWire(t *testing.T) {
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpWriteImm} { // the first is predicted
		a, b := newNodeWith(t, qp.Config{Type: verbs.RC, Cap: verbs.QPCap{MaxSendWR: qp.MaxWR}}), newNodeWith(t, qp.Config{Type: verbs.RC, Cap: verbs.QPCap{MaxRecvWR: qp.MaxWR}})
		a.peer, b.peer = b, a
		a.climb(verbs.RC, nil)
		b.climb(verbs.RC, nil)
		require.NoError(t, b.recvs.Resize(qp.MaxWR))
		region, sge := b.register(make([]byte, 1))
		for range qp.MaxWR {
			b.receive(0)
			a.post(verbs.SendWR{Opcode: op, Inline: []byte{1}, RemoteAddr: sge.Addr, RKey: region.Key()})
		}
		for a.stream.Urgency() != link.Nothing {
			a.transmit(1<<30, 1<<16)
			a.deliver(1<<30, false)
		}
		require.EqualValues(t, 16384, b.qp.Responder.Count())
		a.reconnect() // with as many unacknowledged as there can be
		a.run(1<<30, 1<<16)
		assert.EqualValues(t, qp.MaxWR, b.qp.Counts[hw.RxWrites])
		assert.False(t, a.qp.Requester.Outstanding())
	}
}

func frames(headers ...framing.Header) (stream []byte) {
	for _, h := range headers {
		stream = append(h.Append(stream), bytes.Repeat([]byte{poison}, int(h.Length))...)
	}
	return stream
}

var start = framing.Header{Opcode: framing.OpStart, PSN: 77}

func TestPeerThatBreaksTheRules(t *testing.T) {
	first := framing.Header{Opcode: framing.OpSendFirst, Length: 1, Total: 6}
	for name, stream := range map[string][]framing.Header{
		"a request with no START":         {{Opcode: framing.OpSendOnly, Length: 4}},
		"a request out of turn":           {start, {Opcode: framing.OpSendOnly, MSN: 1, Length: 4}},
		"a middle with no first":          {start, {Opcode: framing.OpSendMiddle, Offset: 4, Length: 4}},
		"two firsts":                      {start, first, first},
		"a gap":                           {start, first, {Opcode: framing.OpSendLast, Offset: 2, Length: 4}},
		"more than it announced":          {start, first, {Opcode: framing.OpSendLast, Offset: 1, Length: 40}},
		"a send that ends as a write":     {start, first, {Opcode: framing.OpWriteLast, Offset: 1, Length: 5}},
		"an ack of what was not sent":     {{Opcode: framing.OpAck, Ack: 2}},
		"an ack in place of a response":   {{Opcode: framing.OpAck, Ack: 1}},
		"a response to another request":   {{Opcode: framing.OpReadRespOnly, MSN: 1, Length: 8}},
		"a response that is too long":     {{Opcode: framing.OpReadRespOnly, Length: 9}},
		"a response that is too short":    {{Opcode: framing.OpReadRespOnly, Length: 7}},
		"a response that starts midway":   {{Opcode: framing.OpReadRespLast, Offset: 4, Length: 4}},
		"an atomic's answer to a read":    {{Opcode: framing.OpAtomicAck, Value: 1}},
		"a refusal of what was not sent":  {{Opcode: framing.OpNak, MSN: 1}},
		"a datagram on a connected queue": {{Opcode: framing.OpDatagram, Length: 4}},
	} {
		t.Run(name, func(t *testing.T) {
			n, memory := newNode(t, verbs.RC, nil), make([]byte, 64)
			_, sge := n.register(memory)
			n.receive(0, sge)
			sge.Length = 8
			n.post(verbs.SendWR{Opcode: verbs.OpRead, SGList: []verbs.SGE{sge}})
			n.transmit(1000, 1000)

			_, err := n.stream.Receive(frames(stream...))
			require.ErrorIs(t, err, framing.ErrMalformed)
			assert.Equal(t, make([]byte, 64), memory)
			assert.Zero(t, n.sends.Len()+n.recvs.Len())
		})
	}
}

func TestResumingWhereNothingWasIsRefused(t *testing.T) {
	a, _ := newWorld(t, 0, nil)
	a.post(verbs.SendWR{Opcode: verbs.OpSend, Inline: []byte("four")})
	a.transmit(1000, 1000)
	var none framing.Position
	for _, at := range []framing.Position{{MSN: 2}, {Offset: 4}, {MSN: 1, Offset: 1}, {MSN: 1<<16 - 1}} {
		assert.ErrorIs(t, a.stream.Resume(at, none), framing.ErrMalformed, "requests %v", at)
		assert.ErrorIs(t, a.stream.Resume(none, at), framing.ErrMalformed, "responses %v", at)
	}
	assert.NoError(t, a.stream.Resume(framing.Position{Offset: 3}, none))
}

func TestMoreReadsThanTheLimitEndTheQP(t *testing.T) {
	n, stream := newNode(t, verbs.RC, nil), []framing.Header{start}
	for msn := range framing.MSN(1000) {
		stream = append(stream, framing.Header{Opcode: framing.OpRead, MSN: msn})
	}
	_, err := n.stream.Receive(frames(stream...))
	require.NoError(t, err)
	assert.Equal(t, framing.MaxReads, n.stream.responses.Len())
	n.transmit(1<<20, 1<<20)
	assert.Equal(t, []verbs.EventType{verbs.EventQPReqErr}, n.events)
}

// FuzzReceive plays a peer that knows the key of the middle of a buffer.
func FuzzReceive(f *testing.F) {
	const guard, room, placeholder = 64, 256, 0x4B4B4B4B
	f.Add(uint8(0), frames(start, framing.Header{Opcode: framing.OpWriteOnlyImm, Key: placeholder, Addr: guard, Length: 9, Total: 9},
		framing.Header{Opcode: framing.OpFetchAdd, MSN: 1, Key: placeholder, Addr: guard}, framing.Header{Opcode: framing.OpReadRespOnly, Length: 8},
		framing.Header{Opcode: framing.OpRead, MSN: 2, Key: placeholder, Addr: guard, Total: 9, Ack: 1}, framing.Header{Opcode: framing.OpNak, MSN: 1, Ack: 1}))
	f.Add(uint8(1), frames(framing.Header{Opcode: framing.OpSendFirst, Length: 1, Total: 9}, framing.Header{Opcode: framing.OpSendLastInv, Offset: 1, Length: 8}))
	f.Add(uint8(2), frames(framing.Header{Opcode: framing.OpDatagramImm, Length: 20}))
	f.Fuzz(func(t *testing.T, kind uint8, stream []byte) {
		n, memory := newNode(t, verbs.RC+verbs.QPType(kind%3), nil), make([]byte, room+2*guard)
		sge := n.registerAt(memory[guard:][:room], guard)
		n.receive(1, sge)
		var in link.Protocol = n.stream
		sge.Length = 8
		switch kind % 3 {
		case 0:
			n.post(verbs.SendWR{Opcode: verbs.OpRead, SGList: []verbs.SGE{sge}})
			n.post(verbs.SendWR{Opcode: verbs.OpSend, SGList: []verbs.SGE{sge}})
		case 2:
			in = NewDatagrams(n.qp).NewPath(verbs.GID{}, verbs.GID{})
		}
		key := frames(framing.Header{Opcode: framing.OpSendOnlyInv, Key: sge.LKey})[framing.HeaderSize:]
		for piece := range slices.Chunk(bytes.ReplaceAll(stream, []byte("KKKK"), key), 23) {
			n.transmit(1<<20, 100)
			n.qp.Responder.StopWaiting()
			if _, err := in.Receive(piece); err != nil {
				require.True(t, errors.Is(err, framing.ErrMalformed) || errors.Is(err, ErrGoodbye), err)
				break
			}
		}
		require.Equal(t, make([]byte, 2*guard), slices.Concat(memory[:guard], memory[guard+room:]))
		require.LessOrEqual(t, n.recvs.Len(), 1)
		require.LessOrEqual(t, n.sends.Len(), 2)
	})
}

func TestNothingPassesAFlushThatWaitsForTheDisk(t *testing.T) {
	a, b := newWorld(t, 0, nil)
	a.stream.Agree(&framing.Greeting{Features: framing.FeatureFlush})
	memory := make([]byte, 8)
	span := mem.RangeOf(memory)
	region, err := b.domain.Register(span, verbs.AccessRemote|verbs.AccessFlushPersistent)
	require.NoError(t, err)
	a.post(verbs.SendWR{
		Opcode: verbs.OpFlush, Flags: verbs.SendSignaled, RemoteAddr: span.IOVA, RKey: region.Key(),
		Flush: verbs.Flush{Placement: verbs.AccessFlushPersistent, Length: 8},
	})
	a.post(verbs.SendWR{Opcode: verbs.OpWrite, Flags: verbs.SendSignaled, Inline: []byte("later"), RemoteAddr: span.IOVA, RKey: region.Key()})
	for range 2 {
		for _, n := range []*node{a, b} {
			n.transmit(1000, 1000)
			n.deliver(1000, false)
		}
		require.Equal(t, make([]byte, 8), memory)
		require.Empty(t, drain(a.sends))
		a.reconnect()
	}
	a.run(1000, 1000)
	assert.Len(t, drain(a.sends), 2)
	assert.Equal(t, "later", string(memory[:5]))
}
