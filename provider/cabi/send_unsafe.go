package main

/*
#include "abi.h"

// The members of the unions in struct ibv_send_wr, which have no names of their own.
typedef __typeof__(((struct ibv_send_wr *)0)->wr.rdma) tv_rdma;
typedef __typeof__(((struct ibv_send_wr *)0)->wr.atomic) tv_atomic;
typedef __typeof__(((struct ibv_send_wr *)0)->wr.ud) tv_ud;
typedef __typeof__(((struct ibv_send_wr *)0)->bind_mw) tv_bind;
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"sync"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/bridge"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// sendChain holds a chain of requests in Go's form, and what they point to.
type sendChain struct {
	wrs      []verbs.SendWR
	binds    []verbs.Bind
	gathered []byte // inline data that came in several pieces
}

var sendChains = sync.Pool{New: func() any { return new(sendChain) }}

func (s *sendChain) release() {
	s.wrs, s.binds, s.gathered = s.wrs[:0], s.binds[:0], s.gathered[:0]
	sendChains.Put(s)
}

//export tv_go_post_send
func tv_go_post_send(c *C.struct_tv_qp, first *C.struct_ibv_send_wr, bad **C.struct_ibv_send_wr) C.int {
	const verb = "ibv_post_send"
	qp := qpOf(c)
	if first != nil && first.next == nil && standsAlone(first) {
		var one [1]verbs.SendWR
		err := translateSend(c, first, &one[0], nil)
		if err == nil {
			err = qp.obj.PostSend(one[:]...)
		}
		return qp.dev.errno(verb, err)
	}

	chain := sendChains.Get().(*sendChain)
	defer chain.release()
	for first != nil {
		rest, err := chain.read(c, first)
		if refused := qp.obj.PostSend(chain.wrs...); refused != nil {
			rest, err = first, refused
			for range accepted(refused) {
				rest = rest.next
			}
		}
		if err != nil {
			*bad = rest
			return qp.dev.errno(verb, err)
		}
		first = rest
	}
	return 0
}

// tv_go_post_batch posts all of a chain or none. The front has checked that it
// is no longer than the queue.
//
//export tv_go_post_batch
func tv_go_post_batch(c *C.struct_tv_qp, first *C.struct_ibv_send_wr) C.int {
	qp := qpOf(c)
	chain := sendChains.Get().(*sendChain)
	defer chain.release()
	_, err := chain.read(c, first)
	if err == nil {
		err = bridge.QP(qp.obj).PostSendAll(chain.wrs)
	}
	return qp.dev.errno("ibv_wr_complete", err)
}

// accepted returns how many requests a post took before it failed.
func accepted(err error) int {
	if refusal, ok := errors.AsType[*provider.PostError](err); ok {
		return refusal.Index
	}
	return 0
}

// read translates requests up to the first bad one, or to one more than the
// queue holds, so that a chain that loops ends too. It returns the rest.
func (s *sendChain) read(qp *C.struct_tv_qp, c *C.struct_ibv_send_wr) (rest *C.struct_ibv_send_wr, err error) {
	s.wrs = s.wrs[:0]
	for ; c != nil && len(s.wrs) <= int(qp.cap.max_send_wr); c = c.next {
		s.wrs = append(s.wrs, verbs.SendWR{})
		if err := translateSend(qp, c, &s.wrs[len(s.wrs)-1], s); err != nil {
			s.wrs = s.wrs[:len(s.wrs)-1]
			return c, err
		}
	}
	return c, nil
}

// standsAlone reports whether a request can be translated with no sendChain.
func standsAlone(c *C.struct_ibv_send_wr) bool {
	return c.opcode != C.IBV_WR_BIND_MW && (c.send_flags&C.IBV_SEND_INLINE == 0 || c.num_sge <= 1)
}

// translateSend fills in wr, which is zero.
func translateSend(qp *C.struct_tv_qp, c *C.struct_ibv_send_wr, wr *verbs.SendWR, chain *sendChain) error {
	wr.ID, wr.Opcode = uint64(c.wr_id), narrow[verbs.Opcode](c.opcode)
	wr.Flags = verbs.SendFlags(c.send_flags &^ C.IBV_SEND_INLINE)
	switch wr.Opcode {
	case verbs.OpLocalInv:
		wr.InvalidateRKey = binary.NativeEndian.Uint32(c.anon0[:])
		return nil
	case verbs.OpBindMW:
		return chain.translateBind(cast[C.tv_bind](&c.anon1), wr)
	}
	if c.num_sge < 0 || c.num_sge > 0 && c.sg_list == nil {
		return errBadList
	}
	wr.SGList = unsafe.Slice(cast[verbs.SGE](c.sg_list), c.num_sge)
	inline := c.send_flags&C.IBV_SEND_INLINE != 0

	rdma := cast[C.tv_rdma](&c.wr)
	switch wr.Opcode {
	case verbs.OpCompareSwap, verbs.OpFetchAdd:
		atomic := cast[C.tv_atomic](&c.wr)
		wr.RemoteAddr, wr.RKey = uint64(atomic.remote_addr), uint32(atomic.rkey)
		wr.CompareAdd, wr.Swap = uint64(atomic.compare_add), uint64(atomic.swap)
		return nil
	case verbs.OpRead:
		wr.RemoteAddr, wr.RKey = uint64(rdma.remote_addr), uint32(rdma.rkey)
		return nil
	case verbs.OpAtomicWrite:
		wr.RemoteAddr, wr.RKey = uint64(rdma.remote_addr), uint32(rdma.rkey)
		if !inline || len(wr.SGList) != 1 || wr.SGList[0].Length != 8 || wr.SGList[0].Addr == 0 {
			return fault.Invalid("an atomic write takes 8 inline bytes, as ibv_wr_atomic_write gives them")
		}
		wr.Swap, wr.SGList = binary.NativeEndian.Uint64(bytesAt(&wr.SGList[0])), nil
		return nil
	case verbs.OpWriteImm:
		wr.Imm = binary.BigEndian.Uint32(c.anon0[:])
		fallthrough
	case verbs.OpWrite:
		wr.RemoteAddr, wr.RKey = uint64(rdma.remote_addr), uint32(rdma.rkey)
	case verbs.OpSendInv:
		wr.InvalidateRKey = binary.NativeEndian.Uint32(c.anon0[:])
	case verbs.OpSendImm:
		wr.Imm = binary.BigEndian.Uint32(c.anon0[:])
		fallthrough
	case verbs.OpSend:
		if qp.ibv.qp_base.qp_type == C.IBV_QPT_UD {
			ud := cast[C.tv_ud](&c.wr)
			if ud.ah == nil {
				return fault.Invalid("a datagram has no address handle")
			}
			wr.Dest = ahOf(cast[C.struct_tv_ah](ud.ah)).obj.Dest(uint32(ud.remote_qpn), uint32(ud.remote_qkey))
		}
	}
	if inline {
		return chain.translateInline(wr, uint64(qp.cap.max_inline_data))
	}
	return nil
}

var errBadList = fault.Invalid("num_sge is negative, or sg_list is NULL")

func bytesAt(sge *verbs.SGE) []byte { return unsafe.Slice(*cast[*byte](&sge.Addr), sge.Length) }

// translateInline replaces wr's list with the bytes that it names.
func (s *sendChain) translateInline(wr *verbs.SendWR, limit uint64) error {
	list := wr.SGList
	wr.SGList = nil
	var total uint64
	for _, sge := range list {
		if sge.Addr == 0 && sge.Length > 0 {
			return fault.Invalid("inline data is at address 0")
		}
		total += uint64(sge.Length)
	}
	switch {
	case total > limit:
		return fault.Invalid("%d bytes of inline data are more than the QP's max_inline_data of %d", total, limit)
	case len(list) == 1:
		wr.Inline = bytesAt(&list[0])
	case total > 0:
		start := len(s.gathered)
		for i := range list {
			s.gathered = append(s.gathered, bytesAt(&list[i])...)
		}
		wr.Inline = s.gathered[start:]
	}
	return nil
}

func (s *sendChain) translateBind(c *C.tv_bind, wr *verbs.SendWR) error {
	if c.mw == nil || c.mw._type != C.IBV_MW_TYPE_2 {
		return fault.Invalid("IBV_WR_BIND_MW takes a window of type 2; ibv_bind_mw binds those of type 1")
	}
	s.binds = append(s.binds, bindingOf(cast[C.struct_tv_mw](c.mw), c.rkey, &c.bind_info))
	wr.Bind = &s.binds[len(s.binds)-1]
	return nil
}
