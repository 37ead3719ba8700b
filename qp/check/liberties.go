package check

import (
	"math/rand/v2"
	"time"

	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file makes the choices. Most tests are short, so a queue's first requests are all held up, and then ever fewer.

// dice are the chances for one choice.
type dice struct{ rand.PCG }

// The kinds of choice.
const (
	delaying = iota + 1
	watching
	scattering
	polling
	arming
)

func (c *Checker) dice(kind, queue, number uint64) *dice {
	d := new(dice)
	d.Seed(c.Seed^kind*0x9E3779B97F4A7C15, queue<<44^number*0xBF58476D1CE4E5B9)
	return d
}

func (q *QP) dice(kind, number uint64) *dice { return q.Checker.dice(kind, uint64(q.Ordinal), number) }

func (d *dice) below(n uint64) uint64 { return d.Uint64() % n }

// sampled says whether to bother the request of that number.
func (d *dice) sampled(number uint64) bool {
	const first, rarest = 16, 512
	return d.below(min(number+1, first*rarest)) < first
}

// delay returns the least time that a request waits. Data is slow and signals are quick, so that a
// signal on another QP overtakes the data that it tells of.
func (q *QP) delay(number uint64, w *queue.SendWQE) time.Duration {
	d := q.dice(delaying, number)
	switch {
	case !d.sampled(number):
		return 0
	case w.Op == verbs.OpWrite && w.Total > wordSize:
		return time.Duration(500+d.below(500)) * time.Microsecond
	}
	return time.Microsecond << d.below(9)
}

// A Piece is a part of a message.
type Piece struct{ Offset, Length uint32 }

// Scatters reports whether the body of the peer's next write, of that length, lands in pieces.
func (q *QP) Scatters(length uint32) bool {
	if !q.Full || length < 3*wordSize {
		return false
	}
	q.writes++
	return q.dice(scattering, q.writes).sampled(q.writes - 1)
}

// Scatter cuts a part of that body, whose first byte goes to addr, between words. The pieces land in
// the order returned, with PiecePause before the last.
func (q *QP) Scatter(body Piece, addr uint64) []Piece {
	d, lead := q.dice(scattering, q.writes^uint64(body.Offset)<<20^1<<63), uint32(-addr%wordSize)
	words := (body.Length - min(lead, body.Length)) / wordSize
	if words < 2 {
		return []Piece{body}
	}
	a := 1 + uint32(d.below(uint64(words/2)))
	b := max(a, words-1-uint32(d.below(uint64(words/2))))
	a, b = lead+a*wordSize, lead+b*wordSize
	if a == b {
		return []Piece{{body.Offset, a}, {body.Offset + a, body.Length - a}}
	}
	head, middle, tail := Piece{body.Offset, a}, Piece{body.Offset + a, b - a}, Piece{body.Offset + b, body.Length - b}
	if d.below(2) == 0 { // programs take the start of a message, or a place near its end, for a sign of the rest
		return []Piece{head, tail, middle}
	}
	return []Piece{tail, head, middle}
}

// PiecePause is how long.
const PiecePause = 200 * time.Microsecond

// allowance bounds the time that the process loses by waits for a poll that does not come: to a quarter, and a little.
type allowance struct {
	owed          time.Duration
	asOf, spentTo time.Duration
}

// patience returns how long something may now wait for a poll.
func (a *allowance) patience(now time.Duration) time.Duration {
	const credit, longest, grain = 40 * time.Millisecond, 20 * time.Millisecond, time.Millisecond
	a.owed, a.asOf = max(0, a.owed-max(0, now-a.asOf)/4), max(a.asOf, now)
	return max(0, min(credit-a.owed, longest).Truncate(grain))
}

// spend counts a wait that has run out. Those that overlap count once.
func (a *allowance) spend(from, now time.Duration) {
	a.owed, a.spentTo = a.owed+max(0, now-max(from, a.spentTo)), max(a.spentTo, now)
}

// garble gives a completion's undefined fields values that are wrong.
func garble(e *queue.CQE, datagram bool) {
	const junk = 0xBAD0BAD
	op := verbs.WCOpcode(e.Opcode)
	received := op == verbs.WCRecv || op == verbs.WCRecvWriteImm
	if e.Status != uint32(verbs.Success) {
		e.Opcode, e.Flags, e.ByteLen, datagram = uint32(verbs.WCRecv), 0, junk, false
		if received {
			e.Opcode = uint32(verbs.WCSend)
		}
	} else if !received && op != verbs.WCRead && op != verbs.WCCompareSwap && op != verbs.WCFetchAdd {
		e.ByteLen = junk
	}
	if verbs.WCFlags(e.Flags)&(verbs.WCWithImm|verbs.WCWithInv) == 0 {
		e.Imm = [4]byte{0xBA, 0xD0, 0xBA, 0xD0}
	}
	if !datagram || !received {
		e.SrcQPN, e.SLID = junk>>4, junk&0xFFFF
	}
}
