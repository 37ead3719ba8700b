package main

// #include "abi.h"
import "C"

import (
	"sync/atomic"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/bridge"
	"github.com/tcpverbs/tcpverbs/internal/cq"
	"github.com/tcpverbs/tcpverbs/internal/qp"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file gives the engine the memory behind front/shortcut.h. It is part of the C
// objects, and the engine does not touch it once they are closed.

// This compiles only if the two trays are of one size.
var _ [unsafe.Sizeof(qp.Tray{})]byte = [unsafe.Sizeof(C.struct_tv_tray{})]byte{}

func shareTray(q *provider.QP, c *C.struct_tv_qp) {
	bridge.QP(q).With(func(m *qp.QP) { m.SetTray(cast[qp.Tray](&c.tray)) })
}

func shareShelf(q *provider.CQ, c *C.struct_tv_cq) {
	shelf := cq.Shelf{Turn: cast[atomic.Uint64](&c.turn), Put: func(wc *verbs.WC) {
		c.offered.timestamp = C.uint64_t(wc.Timestamp)
		putWC(&c.offered.wc, wc)
	}}
	_ = bridge.CQ(q).With(func(queue *cq.Queue) error { // it is not yet closed
		queue.SetShelf(shelf)
		return nil
	})
}
