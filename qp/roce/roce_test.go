package roce

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/hw"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// record collects the headers of the packets that a node sends from now on.
func (n *node) record() *[]ibpacket.Header {
	var all []ibpacket.Header
	n.watch = func(from *node, h *ibpacket.Header) bool {
		if from == n {
			all = append(all, *h)
		}
		return false
	}
	return &all
}

func TestARefusalFailsItsRequestAndNoEarlierOne(t *testing.T) {
	for name, c := range map[string]struct {
		post func(w *world)
		want verbs.Status
	}{
		"bad rkey": {func(w *world) { w.a.post(verbs.OpWrite, w.a.buffer(600, false), w.a.buffer(600, false)) }, verbs.RemAccessErr},
		"a read past its region, in a later part": {func(w *world) {
			w.a.post(verbs.OpRead, w.a.buffer(20_000, false), w.b.buffer(10_000, false))
		}, verbs.RemAccessErr},
		"a send that outgrows its receive": {func(w *world) {
			w.b.postRecv(w.b.buffer(512, false).SGE)
			w.a.post(verbs.OpSend, w.a.buffer(513, false), buffer{})
		}, verbs.RemInvReqErr},
		"a receive with a bad key": {func(w *world) {
			w.b.postRecv(w.a.buffer(512, false).SGE)
			w.a.post(verbs.OpSend, w.a.buffer(8, false), buffer{})
		}, verbs.RemOpErr},
		"a bad lkey": {func(w *world) { w.a.post(verbs.OpWrite, w.b.buffer(8, false), w.b.buffer(8, false)) }, verbs.LocProtErr},
		"a GPU that fails": {func(w *world) {
			w.b.copyErr = errors.New("it has fallen off the bus")
			w.a.post(verbs.OpWrite, w.a.buffer(600, false), w.b.buffer(600, true))
		}, verbs.RemAccessErr},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, verbs.RC, nil)
			w.a.post(verbs.OpRead, w.a.buffer(600, false), w.b.buffer(600, false))
			w.a.post(verbs.OpWrite, w.a.buffer(600, false), w.b.buffer(600, false))
			c.post(w)
			w.a.post(verbs.OpWrite, w.a.buffer(8, false), w.b.buffer(8, false))
			w.run()
			assert.Equal(t, []verbs.Status{verbs.Success, verbs.Success, c.want, verbs.WRFlushErr}, statuses(w.a.sends))
			assert.Zero(t, w.a.roce.Stats.Timeouts)
		})
	}
}

func TestPacketsThatBreakTheRulesGetANAK(t *testing.T) {
	type packet struct {
		op           ibpacket.Opcode
		size, length uint32
	}
	for name, packets := range map[string][]packet{
		"no first":            {{ibpacket.SendMiddle, 256, 0}},
		"no last":             {{ibpacket.SendFirst, 256, 0}, {ibpacket.Read, 0, 8}},
		"two kinds":           {{ibpacket.SendFirst, 256, 0}, {ibpacket.WriteLast, 8, 0}},
		"a short first":       {{ibpacket.SendFirst, 128, 0}},
		"over the MTU":        {{ibpacket.SendOnly, 260, 0}},
		"a write too long":    {{ibpacket.WriteFirst, 256, 260}, {ibpacket.WriteLast, 8, 0}},
		"a write too short":   {{ibpacket.WriteOnly, 8, 12}},
		"a reserved opcode":   {{0x1F, 0, 0}},
		"a read of over 2 GB": {{ibpacket.Read, 0, 1<<31 + 1}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, verbs.RC, nil)
			target, answers := w.b.buffer(1000, false), w.b.record()
			w.b.postRecv(target.SGE)
			for i, p := range packets {
				w.a.forge(ibpacket.Header{Opcode: p.op, PSN: seq(i).psn(77), Addr: target.Addr, Key: target.LKey, Length: p.length}, make([]byte, p.size))
			}
			w.run()
			require.Len(t, *answers, 1)
			assert.Equal(t, ibpacket.Header{Opcode: ibpacket.Ack, DestQPN: 5, PSN: seq(len(packets) - 1).psn(77), Syndrome: ibpacket.NakInvalid}, (*answers)[0])
			assert.Equal(t, verbs.StateErr, w.b.qp.State())
		})
	}
}

func TestOnlyThePeersAddressIsHeard(t *testing.T) {
	w := newWorld(t, verbs.RC, nil)
	w.b.postRecv()
	w.a.forge(ibpacket.Header{Opcode: ibpacket.SendOnly, PSN: 77}, nil)
	ibpacket.Record(w.wire[0].record).From()[0]++
	w.run()
	assert.Empty(t, poll(w.b.recvs))
	assert.EqualValues(t, 1, w.b.roce.Stats.BadPackets)
}

// loseOnce drops the first packet with a PSN that a node sends.
func (n *node) loseOnce(psn ibpacket.PSN) {
	lost := false
	n.watch = func(from *node, h *ibpacket.Header) bool {
		first := !lost && from == n && h.PSN == psn
		lost = lost || first
		return first
	}
}

func TestALossIsRepairedWithNoTimeoutAndHalvesTheWindow(t *testing.T) {
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
		w := newWorld(t, verbs.RC, nil)
		map[verbs.Opcode]*node{verbs.OpWrite: w.a, verbs.OpRead: w.b}[op].loseOnce(78)
		w.a.post(op, w.a.buffer(5000, false), w.b.buffer(5000, false))
		w.run()
		assert.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends))
		assert.Zero(t, w.a.roce.Stats.Timeouts)
		assert.InDelta(t, firstWindow/2, int(w.a.roce.window.size), 1)
	}
}

func TestHardwareCounters(t *testing.T) {
	for name, c := range map[string]struct {
		op                   verbs.Opcode
		size                 int
		harm                 func(w *world)
		requester, responder hw.Counts
	}{
		"no harm":         {verbs.OpWrite, 1000, func(*world) {}, hw.Counts{}, hw.Counts{hw.RxWrites: 1}},
		"a lost request":  {verbs.OpWrite, 1000, func(w *world) { w.a.loseOnce(78) }, hw.Counts{hw.SequenceNaks: 1}, hw.Counts{hw.RxWrites: 1, hw.OutOfSequence: 1}},
		"a lost ACK":      {verbs.OpWrite, 8, func(w *world) { w.b.loseOnce(77) }, hw.Counts{}, hw.Counts{hw.RxWrites: 1, hw.Duplicates: 1}},
		"a lost response": {verbs.OpRead, 768, func(w *world) { w.b.loseOnce(78) }, hw.Counts{hw.ImpliedNaks: 1}, hw.Counts{hw.RxReads: 1, hw.Duplicates: 1}},
		"marks":           {verbs.OpWrite, 1000, func(w *world) { w.marks = 1 }, hw.Counts{}, hw.Counts{hw.RxWrites: 1, hw.Marked: 4}},
	} {
		w := newWorld(t, verbs.RC, nil)
		c.harm(w)
		w.a.post(c.op, w.a.buffer(c.size, false), w.b.buffer(c.size, false))
		w.run()
		assert.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends), name)
		assert.Equal(t, c.requester.ByName(), w.a.qp.Counts.ByName(), name)
		assert.Equal(t, c.responder.ByName(), w.b.qp.Counts.ByName(), name)
	}
}

func TestASilentPeerIsGivenItsTime(t *testing.T) {
	const timeout = 4096 * time.Nanosecond << 14
	for patience, want := range map[time.Duration]time.Duration{10 * time.Second: 10 * time.Second, 0: 8 * timeout} {
		w := newWorld(t, verbs.RC, nil)
		w.loss, w.a.patience = 1, patience
		start := w.now
		w.a.post(verbs.OpSend, w.a.buffer(8, false), buffer{})
		w.run()
		assert.Equal(t, []verbs.Status{verbs.RetryExcErr}, statuses(w.a.sends))
		assert.Equal(t, want, w.now-start)
		assert.Less(t, w.a.roce.Stats.Resent, uint64(30), "it backs off")
		assert.ErrorContains(t, w.a.qp.Err(), "--wire roce")
	}
	w := newWorld(t, verbs.RC, func(a *verbs.QPAttr) { a.Timeout = 0 })
	w.loss, w.a.patience = 1, time.Second
	w.a.post(verbs.OpWrite, w.a.buffer(8, false), w.b.buffer(8, false))
	w.runFor(time.Minute)
	w.loss = 0
	w.run()
	assert.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends), "a timeout of 0 is for ever")
}

func TestAnAnswerThatLiesUnreadIsNoSilence(t *testing.T) {
	w := newWorld(t, verbs.RC, nil)
	w.a.post(verbs.OpWrite, w.a.buffer(8, false), w.b.buffer(8, false))
	w.step()
	w.b.drive()
	w.now += time.Second
	w.run()
	assert.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends))
	assert.Zero(t, w.a.roce.Stats.Timeouts)
}

func TestRNR(t *testing.T) {
	w := newWorld(t, verbs.RC, func(a *verbs.QPAttr) { a.RNRRetry = 2 })
	w.a.post(verbs.OpWriteImm, w.a.buffer(600, false), w.b.buffer(600, false))
	w.run()
	assert.Equal(t, []verbs.Status{verbs.RNRRetryExcErr}, statuses(w.a.sends))

	w = newWorld(t, verbs.RC, func(a *verbs.QPAttr) { a.MinRNRTimer = 0 }) // 655 ms
	w.a.post(verbs.OpSend, w.a.buffer(8, false), buffer{})
	w.runFor(2 * latency)
	w.a.drive()
	require.True(t, w.a.roce.postponed)
	w.b.postRecv(w.b.buffer(8, false).SGE)
	w.runFor(3 * latency)
	w.a.drive()
	assert.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends), "a receive ends the wait")
}

func TestMarksAreAnsweredAndTheAnswersObeyed(t *testing.T) {
	took := func(kind verbs.QPType, op verbs.Opcode, marks float64) time.Duration {
		w := newWorld(t, kind, nil)
		w.marks = marks
		start, local, remote := w.now, w.a.buffer(100_000, false), w.b.buffer(100_000, false)
		for range 10 {
			w.a.post(op, local, remote)
			for w.a.sends.Len() == 0 || len(w.wire) > 0 {
				require.True(t, w.step())
				w.a.drive()
			}
			require.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends))
		}
		sent := w.a.roce.Stats.CNPsSent + w.b.roce.Stats.CNPsSent
		assert.Equal(t, marks > 0, sent > 0)
		assert.LessOrEqual(t, sent, 2*uint64((w.now-start)/cnpEvery+1))
		return w.now - start
	}
	assert.Greater(t, took(verbs.RC, verbs.OpWrite, 1), 4*took(verbs.RC, verbs.OpWrite, 0))
	assert.Greater(t, took(verbs.RC, verbs.OpRead, 1), 2*took(verbs.RC, verbs.OpRead, 0))
	assert.Greater(t, took(verbs.UC, verbs.OpWrite, 1), 2*took(verbs.UC, verbs.OpWrite, 0))
}

func TestRate(t *testing.T) {
	w := newWorld(t, verbs.RC, func(a *verbs.QPAttr) { a.PathMTU = verbs.MTU4096 })
	w.a.rate = 1e6
	start := w.now
	w.a.post(verbs.OpWrite, w.a.buffer(250_000, false), w.b.buffer(250_000, false))
	for w.a.sends.Len() == 0 {
		require.True(t, w.step())
	}
	assert.InEpsilon(t, 2*time.Second, w.now-start, 0.03)
	assert.Zero(t, w.a.roce.Stats.Resent)
}

func TestAnACKRidesBehindAReplyAndIsTakenFirst(t *testing.T) {
	w := newWorld(t, verbs.RC, nil)
	w.a.postRecv(w.b.buffer(64, false).SGE) // its bad key flushes whatever has not completed
	w.b.postRecv(w.b.buffer(64, false).SGE)
	w.a.post(verbs.OpSend, w.a.buffer(64, false), buffer{})
	w.step()
	w.b.post(verbs.OpSend, w.b.buffer(64, false), buffer{})
	w.b.drive()
	assert.Len(t, w.wire, 1)
	w.run()
	assert.Equal(t, []verbs.Status{verbs.Success}, statuses(w.a.sends))
}
