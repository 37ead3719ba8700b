package interop

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os/signal"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// traffic is checked work on a connected QP, which both ends do at once. Each round
// writes, reads that back, adds to a counter and sends. A request that is lost,
// repeated, reordered or damaged fails it.
type traffic struct {
	qp      *provider.QP
	mr      *provider.MR
	largest int
	rounds  *atomic.Int64
}

// The areas of a traffic's region, each of the largest size.
const (
	counterArea = iota
	sourceArea
	targetArea
	readArea
	inboxArea
	areas

	lastRound = 1 << 31
)

func newTraffic(pd *provider.PD, qp *provider.QP, largest int, rounds *atomic.Int64) (*traffic, error) {
	buf, err := syscall.Mmap(-1, 0, areas*largest, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		return nil, err
	}
	mr, err := pd.RegMRIOVA(buf, 0, verbs.AccessRemote)
	return &traffic{qp, mr, largest, rounds}, err
}

func (tr *traffic) area(n, size int) ([]byte, []verbs.SGE) {
	return tr.mr.Bytes()[n*tr.largest:][:size], []verbs.SGE{tr.mr.SGE(n*tr.largest, size)}
}

func (tr *traffic) next(cq *provider.CQ) (verbs.WC, error) {
	wc, err := cq.Next(context.Background())
	return wc, errors.Join(err, tr.qp.Err())
}

func (tr *traffic) receive() (verbs.WC, error) {
	_, inbox := tr.area(inboxArea, tr.largest)
	if err := tr.qp.PostRecv(verbs.RecvWR{SGList: inbox}); err != nil {
		return verbs.WC{}, err
	}
	return tr.qp.RecvCQ().Next(context.Background())
}

// run goes on until stop, and then until the other end stops too.
func (tr *traffic) run(stop context.Context) error {
	err := tr.qp.PostSend(verbs.SendWR{Opcode: verbs.OpSendImm, Imm: tr.mr.RKey()})
	hello, failure := tr.receive()
	if err = errors.Join(err, failure); err != nil {
		return err
	}
	checked := make(chan error, 1)
	go func() { checked <- tr.checkMessages() }()
	for round := uint32(0); err == nil && stop.Err() == nil; round++ {
		err = tr.round(round, hello.Imm)
	}
	if err == nil {
		err = tr.qp.PostSend(verbs.SendWR{Opcode: verbs.OpSendImm, Imm: lastRound, Flags: verbs.SendSignaled})
		_, failure = tr.qp.SendCQ().Next(context.Background())
	}
	return errors.Join(err, failure, <-checked)
}

func (tr *traffic) round(n, key uint32) error {
	size := rand.N(tr.largest>>rand.N(12) + 1)
	source, from := tr.area(sourceArea, size)
	read, into := tr.area(readArea, size)
	old, result := tr.area(counterArea, 16)
	result[0].Addr, result[0].Length = 8, 8
	pair.Fill(source, byte(n))
	target := uint64(targetArea * tr.largest)
	err := tr.qp.PostSend(
		verbs.SendWR{Opcode: verbs.OpWrite, SGList: from, RemoteAddr: target, RKey: key},
		verbs.SendWR{Opcode: verbs.OpRead, SGList: into, RemoteAddr: target, RKey: key},
		verbs.SendWR{Opcode: verbs.OpFetchAdd, SGList: result, CompareAdd: 1, RKey: key},
		verbs.SendWR{Opcode: verbs.OpSendImm, SGList: from, Imm: n, Flags: verbs.SendSignaled},
	)
	if err == nil {
		_, err = tr.next(tr.qp.SendCQ())
	}
	if count := binary.NativeEndian.Uint64(old[8:]); err == nil && (count != uint64(n) || !bytes.Equal(source, read)) {
		err = fmt.Errorf("WRONG DATA in round %d: the counter was %d", n, count)
	}
	tr.rounds.Add(1)
	return err
}

func (tr *traffic) checkMessages() error {
	want := make([]byte, tr.largest)
	for n := uint32(0); ; n++ {
		wc, err := tr.receive()
		if err != nil || wc.Imm == lastRound {
			return err
		}
		if got, _ := tr.area(inboxArea, int(wc.ByteLen)); wc.Imm != n || !bytes.Equal(got, pair.Fill(want[:wc.ByteLen], byte(n))) {
			return fmt.Errorf("WRONG DATA in message %d, which says that it is %d", n, wc.Imm)
		}
	}
}

const trafficQPs = 3

// trafficRole is "LARGEST [SERVER]". It runs traffic on connections that the
// connection manager makes, prints its progress, and stops at SIGTERM.
var trafficRole = testenv.NewRole("traffic", func(args []string) error {
	stop, cancel := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer cancel()
	largest, _ := strconv.Atoi(args[0])
	dev, err := provider.Open()
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	connect := func() (*provider.Conn, error) {
		return pd.Dial(stop, net.JoinHostPort(args[1], "7"), provider.ConnAttr{})
	}
	if len(args) == 1 {
		l, err := pd.Listen(stop, ":7")
		if err != nil {
			return err
		}
		connect = func() (*provider.Conn, error) { return l.Accept(stop, provider.ConnAttr{}) }
	}
	var rounds [trafficQPs]atomic.Int64
	ended := make(chan error)
	for i := range rounds {
		conn, err := connect()
		if err != nil {
			return err
		}
		tr, err := newTraffic(pd, conn.QP, largest, &rounds[i])
		if err != nil {
			return err
		}
		go func() { ended <- tr.run(stop) }()
	}
	go func() {
		for last := [trafficQPs]int64{}; ; { // a line for each time that every QP has moved
			for i := range rounds {
				for rounds[i].Load() < last[i]+2 {
					time.Sleep(20 * time.Millisecond)
				}
			}
			for i := range rounds {
				last[i] = rounds[i].Load()
			}
			fmt.Println("progress", last)
			time.Sleep(50 * time.Millisecond)
		}
	}()
	for range rounds {
		err = errors.Join(err, <-ended)
	}
	if err == nil { // stay until the other end has had its last acknowledgement
		again, cancel := signal.NotifyContext(context.Background(), syscall.SIGINT)
		defer cancel()
		fmt.Println("finished")
		<-again.Done()
	}
	return err
})
