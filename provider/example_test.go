package provider_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// check, like must, stands for a program's own handling of errors.
func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Two queue pairs meet at an address, and one sends the other a message.
func Example() {
	ctx := context.Background()
	dev := must(provider.Open(provider.WithAddr("127.0.0.1")))
	defer dev.Close()
	pd := must(dev.AllocPD())
	listener := must(pd.Listen(ctx, "127.0.0.1:0"))

	go func() {
		client := must(pd.Dial(ctx, listener.Addr().String(), provider.ConnAttr{}))
		defer client.Close()
		check(client.Send(ctx, []byte("hello")))
	}()

	server := must(listener.Accept(ctx, provider.ConnAttr{}))
	buf := make([]byte, 64)
	n := must(server.Recv(ctx, buf))
	_, err := server.Recv(ctx, buf)
	fmt.Printf("%s, then %v\n", buf[:n], err)
	// Output: hello, then EOF
}

// Goroutines share a hand-connected QP, to count in the peer's memory.
func ExampleNewBlocking() {
	ctx := context.Background()
	dev := must(provider.Open(provider.WithAddr("127.0.0.1")))
	defer dev.Close()
	pd := must(dev.AllocPD())
	ours, theirs := must(pd.CreateQP(provider.QPInitAttr{})), must(pd.CreateQP(provider.QPInitAttr{}))
	check(ours.Connect(theirs.Endpoint()))
	check(theirs.Connect(ours.Endpoint()))
	counter := must(pd.RegMR(make([]byte, 8), verbs.AccessRemote)).Remote()

	calls := must(provider.NewBlocking(ours, provider.BlockingAttr{}))
	var wg sync.WaitGroup
	for range 1000 {
		wg.Go(func() { must(calls.FetchAdd(ctx, counter, 1)) })
	}
	wg.Wait()
	fmt.Println(must(calls.CompareSwap(ctx, counter, 1000, 0)))

	err := calls.Read(ctx, make([]byte, 9), counter)
	fmt.Println(errors.Is(err, verbs.RemAccessErr), errors.Is(err, io.EOF))
	// Output:
	// 1000
	// true false
}

// A QP that is aimed at itself posts a receive and a send, and polls.
func ExampleQP_PostSend() {
	dev := must(provider.Open(provider.WithAddr("127.0.0.1")))
	defer dev.Close()
	pd := must(dev.AllocPD())
	qp := must(pd.CreateQP(provider.QPInitAttr{}))
	check(qp.Connect(qp.Endpoint()))

	inbox := must(pd.RegMR(make([]byte, 64), verbs.AccessLocalWrite))
	check(qp.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{inbox.SGE(0, 64)}}))
	check(qp.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Inline: []byte("hello")}))
	wc := must(qp.RecvCQ().Next(context.Background()))
	fmt.Printf("%s\n", inbox.Bytes()[:wc.ByteLen])
	// Output: hello
}

// Endpoints can travel by any means. The target of a write or a read makes no call.
func ExampleQP_Connect() {
	dev := must(provider.Open(provider.WithAddr("127.0.0.1")))
	defer dev.Close()
	pd := must(dev.AllocPD())
	a, b := must(pd.CreateQP(provider.QPInitAttr{})), must(pd.CreateQP(provider.QPInitAttr{}))
	check(a.Connect(b.Endpoint()))
	check(b.Connect(a.Endpoint()))

	remote := must(pd.RegMR([]byte("a remote region"), verbs.AccessRemote))
	local := must(pd.RegMR(make([]byte, 15), verbs.AccessLocalWrite))
	check(a.PostSend(
		verbs.SendWR{Opcode: verbs.OpWrite, Inline: []byte("shared"), RemoteAddr: remote.Addr() + 2, RKey: remote.RKey()},
		verbs.SendWR{
			Opcode: verbs.OpRead, Flags: verbs.SendSignaled,
			SGList: []verbs.SGE{local.SGE(0, 15)}, RemoteAddr: remote.Addr(), RKey: remote.RKey(),
		},
	))
	must(a.SendCQ().Next(context.Background()))
	fmt.Printf("%s\n", local.Bytes())
	// Output: a shared region
}

// A datagram arrives behind a header of verbs.GRHSize bytes.
func ExampleQP_Ready() {
	const qkey = 1234
	dev := must(provider.Open(provider.WithAddr("127.0.0.1")))
	defer dev.Close()
	pd := must(dev.AllocPD())
	qp := must(pd.CreateQP(provider.QPInitAttr{Type: verbs.UD}))
	check(qp.Ready(qkey))

	inbox := must(pd.RegMR(make([]byte, 100), verbs.AccessLocalWrite))
	check(qp.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{inbox.SGE(0, 100)}}))
	check(qp.PostSend(verbs.SendWR{Opcode: verbs.OpSend, Inline: []byte("ping"), Dest: verbs.Dest{GID: dev.GID(), QPN: qp.Num(), QKey: qkey}}))
	wc := must(qp.RecvCQ().Next(context.Background()))
	fmt.Printf("%s from %v\n", inbox.Bytes()[verbs.GRHSize:wc.ByteLen], verbs.ParseGRH(inbox.Bytes()).Source)
	// Output: ping from 127.0.0.1
}

// A failed request gives its status, and the QP says why.
func ExampleQP_Err() {
	dev := must(provider.Open(provider.WithAddr("127.0.0.1")))
	defer dev.Close()
	qp := must(must(dev.AllocPD()).CreateQP(provider.QPInitAttr{}))
	check(qp.Connect(qp.Endpoint()))

	check(qp.PostSend(verbs.SendWR{ID: 9, Opcode: verbs.OpSend, SGList: []verbs.SGE{{Length: 8, LKey: 1}}}))
	_, err := qp.SendCQ().Next(context.Background())
	fmt.Println(errors.Is(err, verbs.LocProtErr))
	fmt.Println(qp.Err())
	// Output:
	// true
	// LOC_PROT_ERR: SEND with wr_id 0x9: key 0x1 is not registered
}
