// Blocking measures the Go API's blocking calls, or the same work done by posting and polling.
//
//	blocking call|do|post ping|read|write LINK SIZE COUNT PORT [HOST]
//
// "call" passes plain slices, and "do" registered memory. The end that is given a host prints the figures.
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func main() {
	args := os.Args[1:]
	if len(args) < 6 {
		check(errors.New("usage: blocking call|do|post ping|read|write LINK SIZE COUNT PORT [HOST]"))
	}
	way, test, size, count, client := args[0], args[1], must(strconv.Atoi(args[3])), must(strconv.Atoi(args[4])), len(args) > 6
	var meeting net.Conn
	if client {
		meeting = must(net.Dial("tcp", net.JoinHostPort(args[6], args[5])))
	} else {
		meeting = must(must(net.Listen("tcp", ":"+args[5])).Accept())
	}
	dev := must(provider.Open(provider.WithAddr(meeting.LocalAddr().(*net.TCPAddr).IP.String()), provider.WithLocal(args[2])))
	defer dev.Close()
	e := connect(context.Background(), must(dev.AllocPD()), meeting, way, size)
	switch {
	case test == "ping" && client:
		latency(count, 2, func() { e.send(); e.receive() })
	case test == "ping":
		for range count {
			e.receive()
			e.send()
		}
	case test == "read" && client:
		latency(count, 1, e.read)
	case client:
		e.write(64) // connects
		start := time.Now()
		rate := float64(e.write(count)) / time.Since(start).Seconds()
		fmt.Printf("rate=%f\nbandwidth=%f\n", rate, rate*float64(size))
	}
	swap(meeting, uint8(0)) // both have finished
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "blocking:", err)
		os.Exit(1)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func swap[T any](meeting net.Conn, ours T) (theirs T) {
	check(binary.Write(meeting, binary.BigEndian, ours))
	check(binary.Read(meeting, binary.BigEndian, &theirs))
	return theirs
}

func latency(count, legs int, round func()) {
	times := make([]float64, count)
	for i := range times {
		start := time.Now()
		round()
		times[i] = time.Since(start).Seconds() * 1e6 / float64(legs)
	}
	slices.Sort(times)
	fmt.Printf("p50=%f\nrate=%f\n", times[count/2], 1e6/times[count/2]/float64(legs))
}

// An end does each kind of work in one of the ways.
type end struct {
	send, receive, read func()
	write               func(count int) (done int)
}

func connect(ctx context.Context, pd *provider.PD, meeting net.Conn, way string, size int) end {
	qp := must(pd.CreateQP(provider.QPInitAttr{SignalAll: true}))
	mr := must(pd.RegMR(make([]byte, 2*size), verbs.AccessRemote))
	check(qp.Connect(swap(meeting, qp.Endpoint())))
	out, in, there := mr.Bytes()[:size], mr.Bytes()[size:], swap(meeting, mr.Remote()).Add(size)
	write := verbs.SendWR{Opcode: verbs.OpWrite, SGList: []verbs.SGE{mr.SGE(0, size)}, RemoteAddr: there.Addr, RKey: there.RKey}
	depth := min(64, max(1, 8<<20/size))
	defer swap(meeting, uint8(0)) // both have their receives
	if way == "post" {
		return posting(ctx, qp, write, mr.SGE(size, size), out, depth)
	}
	b := must(provider.NewBlocking(qp, provider.BlockingAttr{}))
	return end{
		send:    func() { check(b.Send(ctx, out)) },
		receive: func() { must(b.Recv(ctx, in)) },
		read:    func() { check(b.Read(ctx, in, there)) },
		write: func(count int) int {
			var writers sync.WaitGroup
			each := count/depth + 1
			for range depth {
				writers.Go(func() {
					for range each {
						if way == "do" {
							must(b.Do(ctx, write))
						} else {
							check(b.Write(ctx, out, there))
						}
					}
				})
			}
			writers.Wait()
			return each * depth
		},
	}
}

func posting(ctx context.Context, qp *provider.QP, write verbs.SendWR, inbox verbs.SGE, out []byte, depth int) end {
	receive, read := verbs.RecvWR{SGList: []verbs.SGE{inbox}}, write
	read.Opcode, read.SGList = verbs.OpRead, receive.SGList
	check(qp.PostRecv(receive, receive))
	wcs := make([]verbs.WC, depth)
	await := func(cq *provider.CQ, most int) int {
		n := must(cq.Wait(ctx, wcs[:most]))
		check(wcs[n-1].Err())
		return n
	}
	do := func(wr verbs.SendWR) {
		check(qp.PostSend(wr))
		await(qp.SendCQ(), 1)
	}
	return end{
		send: func() { do(verbs.SendWR{Opcode: verbs.OpSend, Inline: out}) },
		receive: func() {
			await(qp.RecvCQ(), 1)
			check(qp.PostRecv(receive))
		},
		read: func() { do(read) },
		write: func(count int) (done int) {
			for posted := 0; done < count; done += await(qp.SendCQ(), depth) {
				for ; posted < min(count, done+depth); posted++ {
					check(qp.PostSend(write))
				}
			}
			return done
		},
	}
}
