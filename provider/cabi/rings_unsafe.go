package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/queue"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// These compile only if rings.h and package queue agree.
var (
	_ [unsafe.Sizeof(queue.WorkRing{})]byte         = [C.sizeof_struct_tv_work_ring]byte{}
	_ [unsafe.Offsetof(queue.WorkRing{}.Takes)]byte = [unsafe.Offsetof(C.struct_tv_work_ring{}.takes)]byte{}
	_ [unsafe.Sizeof(queue.CompletionRing{})]byte   = [C.sizeof_struct_tv_completion_ring]byte{}
	_ [unsafe.Sizeof(queue.SendWQE{})]byte          = [C.sizeof_struct_tv_send_wqe]byte{}
	_ [unsafe.Offsetof(queue.SendWQE{}.Count)]byte  = [unsafe.Offsetof(C.struct_tv_send_wqe{}.count)]byte{}
	_ [unsafe.Sizeof(queue.RecvWQE{})]byte          = [C.sizeof_struct_tv_recv_wqe]byte{}
	_ [unsafe.Sizeof(queue.CQE{})]byte              = [C.sizeof_struct_tv_cqe]byte{}
	_ [unsafe.Offsetof(queue.CQE{}.SLID)]byte       = [unsafe.Offsetof(C.struct_ibv_wc{}.slid)]byte{}
	_ [unsafe.Offsetof(queue.CQE{}.Timestamp)]byte  = [unsafe.Offsetof(C.struct_tv_cqe{}.timestamp)]byte{}
	_ [unsafe.Sizeof(verbs.Dest{})]byte             = [C.sizeof_struct_tv_destination]byte{}
	_ [unsafe.Sizeof(verbs.Bind{})]byte             = [C.sizeof_struct_tv_binding]byte{}
)

// share gives C the address of something that an object's handle keeps alive. The heap never moves.
func share[Field, T any](field *Field, p *T) { *cast[uintptr](field) = uintptr(unsafe.Pointer(p)) }

func shareQueues(q *kmodshim.QP, c *C.struct_tv_qp, sendCQ *C.struct_ibv_cq) {
	q.With(func(m *qp.QP) {
		sends, receives := m.Rings()
		share(&c.sends.ring, sends)
		share(&c.receives.ring, receives)
	})
	share(&c.sends.doorbell, q)
	share(&c.receives.doorbell, q)
	if sendCQ != nil { // or else the send queue takes no opcode
		share(&c.completions, cast[C.struct_tv_cq](sendCQ).ring)
	}
}
