package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/standby"
	"github.com/tcpverbs/tcpverbs/qp"
)

// This file has all that the data path asks of Go: the doorbells, progress and completion events.

var (
	_ [unsafe.Sizeof(standby.Thread{})]byte        = [C.sizeof_struct_tv_standby]byte{}
	_ [unsafe.Offsetof(standby.Thread{}.Call)]byte = [unsafe.Offsetof(C.struct_tv_standby{}.call)]byte{}
)

var hotCalls = [C.TV_LEAVE]func(*standby.Thread){
	C.TV_PROGRESS:      func(t *standby.Thread) { (*progress.CQ)(t.Argument).Progress(int(t.Result)) },
	C.TV_RING_SEND:     func(t *standby.Thread) { (*kmodshim.QP)(t.Argument).RingSend() },
	C.TV_RING_RECV:     func(t *standby.Thread) { (*kmodshim.QP)(t.Argument).RingRecv() },
	C.TV_RING_SRQ:      func(t *standby.Thread) { progress.RingShared((*qp.RecvQueue)(t.Argument)) },
	C.TV_ARM_CQ:        func(t *standby.Thread) { arm(t, false) },
	C.TV_ARM_SOLICITED: func(t *standby.Thread) { arm(t, true) },
	C.TV_SPIN_CHANNEL:  spinChannel,
	C.TV_TAKE_CQ_EVENT: takeCQEvent,
	C.TV_NOTE_STACK:    noteStack,
}

//export tv_go_stand_by
func tv_go_stand_by(t *C.struct_tv_standby) C.int {
	standby.Serve(cast[standby.Thread](t), hotCalls[:])
	return 0
}

func arm(t *standby.Thread, solicitedOnly bool) {
	cq := cqOf((*C.struct_tv_cq)(t.Argument))
	t.Result = int32(cq.dev.errno("ibv_req_notify_cq", cq.obj.ReqNotify(solicitedOnly)))
}

// spinChannel gives 0 if it has won the caller the right to one event.
func spinChannel(t *standby.Thread) {
	t.Result = C.EAGAIN
	if bridge.Channel(channelOf((*C.struct_tv_channel)(t.Argument)).obj).Spin() {
		t.Result = 0
	}
}

func takeCQEvent(t *standby.Thread) {
	t.Result = C.EAGAIN
	if cq, ok := bridge.Channel(channelOf((*C.struct_tv_channel)(t.Argument)).obj).Take(); ok {
		t.Result, *(*uintptr)(t.Second) = 0, structOf(cq.Owner)
	}
}
