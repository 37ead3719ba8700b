package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// recvQueue is a QP's own receive queue, or else a shared one. It is no
// interface, since requests passed through one would move to the heap.
type recvQueue struct {
	qp  *provider.QP
	srq *provider.SRQ
}

//export tv_go_post_recv
func tv_go_post_recv(c *C.struct_tv_qp, first *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	qp := qpOf(c)
	return qp.dev.errno("ibv_post_recv", recvQueue{qp: qp.obj}.postChain(first, bad))
}

//export tv_go_post_srq_recv
func tv_go_post_srq_recv(c *C.struct_tv_srq, first *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	srq := srqOf(c)
	return srq.dev.errno("ibv_post_srq_recv", recvQueue{srq: srq.obj}.postChain(first, bad))
}

func (q recvQueue) post(wrs []verbs.RecvWR) error {
	if q.qp != nil {
		return q.qp.PostRecv(wrs...)
	}
	return q.srq.PostRecv(wrs...)
}

// postChain posts a chain a few requests at a time, from the stack.
func (q recvQueue) postChain(c *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) error {
	var wrs [8]verbs.RecvWR
	for c != nil {
		first, n := c, 0
		for ; c != nil && n < len(wrs) && (c.num_sge == 0 || c.num_sge > 0 && c.sg_list != nil); c, n = c.next, n+1 {
			wrs[n] = verbs.RecvWR{ID: uint64(c.wr_id), SGList: unsafe.Slice(cast[verbs.SGE](c.sg_list), c.num_sge)}
		}
		err := errBadList
		if n > 0 {
			err = q.post(wrs[:n])
		}
		if err != nil {
			for range accepted(err) {
				first = first.next
			}
			*bad = first
			return err
		}
	}
	return nil
}
