package check

import (
	"cmp"
	"encoding/binary"
	"hash/crc32"
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the rules for requests that use the same memory.

// join gives an element its area, and judges it against the others there.
func (u *use) join(e extent) {
	near := all.areas.overlapping(e)
	scratch := slices.ContainsFunc(near, func(a *area) bool { return a.scratch || u.role != source && a.extent == e && a.incoming() != nil })
	var waiting []*Claim
	for _, a := range near {
		other := a.incoming()
		if !scratch {
			u.judge(a, min(a.end, e.end)-max(a.start, e.start))
		}
		if other == nil || a.scratch {
			continue
		}
		other.claim.unwatch()
		if u.role == source && other.role == target { // one buffer serves for the question and its answer
			other.claim.excused = true
		} else if scratch && other.claim.hidden {
			waiting = append(waiting, other.claim)
		}
	}
	for _, c := range waiting {
		c.land()
	}
	all.areas.add(u, e)
	u.area.scratch = scratch
}

func (u *use) judge(a *area, shared uint64) {
	c := u.claim
	for _, other := range a.newest {
		if other == nil || other.claim == c || !other.claim.needsMemory() && other.role != target {
			continue
		}
		switch o, oneQueue := other.claim, other.claim.receives == nil && c.receives == nil && other.claim.qp == c.qp; {
		case u.role == source && other.role == result && oneQueue:
			c.judgeFence(o)
		case oneQueue && (other.role == source || o.number < c.qp.fenced):
		case u.role != result && other.role != result && (u.role == source || other.role == source):
			// A receive may be for the answer to that send. If not, judgeStore finds out.
		case u.role == target && other.role == target && shared <= c.receives.headroom:
		case other.role == target && o.qp == nil && o.receives.listeners == 0 && o.receives != c.receives: // nothing can land there yet
		default:
			c.collides(o, "use the same memory here")
		}
	}
}

func (c *Claim) collides(earlier *Claim, how string) {
	c.checker.errorf(report.Overlap, c.posted(), earlier.posted(), "%v and %v "+how+", and nothing orders them; wait for the earlier one's completion", c, earlier)
	c.excused, earlier.excused = true, true
}

// judgeFence judges a request that depends on an earlier read or atomic of its own queue.
func (c *Claim) judgeFence(fetch *Claim) {
	if fetch.number >= c.qp.fenced {
		c.checker.errorf(report.Fence, c.posted(), fetch.posted(), "%v can overtake the %v with wr_id %#x, which uses the same memory; "+
			"set IBV_SEND_FENCE on it, or wait for that completion", c, fetch.op, fetch.id)
	}
	c.afterResult = true
}

// joinRemote is join for the peer's memory.
func (c *Claim) joinRemote(w *queue.SendWQE) {
	u, length := &c.remote, w.Total
	switch w.Op {
	case verbs.OpRead:
		u.role = source
	case verbs.OpWrite, verbs.OpWriteImm:
		u.role = target
	case verbs.OpCompareSwap, verbs.OpFetchAdd, verbs.OpAtomicWrite:
		u.role, length = result, 8
	default:
		return
	}
	e := extent{c.qp.space | uint64(w.Key), w.Addr, w.Addr + length}
	if e.start >= e.end || length > 1<<32 || c.qp.Racing {
		return
	}
	u.claim, c.poster = c, Poster()
	for _, a := range all.areas.overlapping(e) {
		for _, other := range a.newest[:result] {
			if other == nil || !other.claim.needsMemory() || u.role == source && other.role == source {
				continue
			}
			switch o := other.claim; {
			case o.poster != c.poster: // threads race on purpose, over locks and counters
			case o.qp == c.qp && other.role == source:
				afterResult := c.afterResult
				c.judgeFence(o)
				c.afterResult = afterResult
			case o.qp == c.qp, u.role == result:
			case u.role == other.role && a.extent == e && o.payload == c.payload: // the order makes no difference
			default:
				c.collides(o, "use the same memory at the peer")
			}
		}
	}
	all.areas.add(u, e)
}

// spaceOf returns the upper half of the spaces of a peer's keys, which is never 0.
func spaceOf(peer verbs.GID) uint64 { return uint64(crc32.Checksum(peer[:], castagnoli)|1) << 32 }

func (c *Claim) sumPayload(w *queue.SendWQE) {
	if w.Count == 0 {
		c.payload = crc32.Checksum(w.Inline(), castagnoli)
	}
	for i := range c.uses {
		c.payload = crc32.Update(c.payload, castagnoli, binary.NativeEndian.AppendUint32(make([]byte, 0, 4), c.uses[i].sums.body))
	}
}

// judgeStore judges bytes of the peer's that land in an extent, by a receive or else a WRITE.
func (q *QP) judgeStore(e extent, receive *Claim) {
	var send *Claim
	for _, a := range all.areas.overlapping(e) {
		u := a.newest[source]
		if a.scratch {
			return
		} else if u != nil && u.older == nil && u.claim.needsMemory() {
			send = cmp.Or(send, u.claim)
		}
	}
	if send != nil && !send.excused {
		send.excused = true
		q.errorf(report.Overlap, send.posted(), receive.posted(), "the peer's message lands in the buffer of %v, which may not have been sent yet", send)
	}
}
