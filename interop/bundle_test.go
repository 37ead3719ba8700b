package interop

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// bundle is a role's device, with one CQ for all its QPs. Their messages are empty,
// but for an immediate.
type bundle struct {
	dev   *provider.Device
	pd    *provider.PD
	cq    *provider.CQ
	inbox []verbs.SGE
}

var transports = map[string]verbs.QPType{"RC": verbs.RC, "UC": verbs.UC, "UD": verbs.UD}

func openBundle() *bundle {
	b := &bundle{dev: must(provider.Open())}
	b.pd, b.cq = must(b.dev.AllocPD()), must(b.dev.CreateCQ(1<<16))
	b.inbox = []verbs.SGE{must(b.pd.RegMR(make([]byte, verbs.GRHSize), verbs.AccessLocalWrite)).SGE(0, verbs.GRHSize)}
	return b
}

func (b *bundle) newQP(transport string) *provider.QP {
	return must(b.pd.CreateQP(provider.QPInitAttr{Type: transports[transport], SendCQ: b.cq, RecvCQ: b.cq, SignalAll: true}))
}

// aim takes q to RTS, with a few receives posted.
func (b *bundle) aim(q *provider.QP, peer verbs.Endpoint) (err error) {
	if q.Type() == verbs.UD {
		err = q.Ready(pair.QKey)
	} else {
		err = q.Connect(peer)
	}
	for range 8 {
		err = errors.Join(err, q.PostRecv(verbs.RecvWR{SGList: b.inbox}))
	}
	return err
}

func sendImm(q *provider.QP, peer verbs.Endpoint, imm uint32) error {
	return q.PostSend(verbs.SendWR{Opcode: verbs.OpSendImm, Imm: imm, Dest: verbs.Dest{GID: peer.GID, QPN: peer.QPN, QKey: pair.QKey}})
}

// exchange sends one message between two new QPs of the bundle, which may be one, and closes them.
func (b *bundle) exchange(transport string, looped bool) error {
	from := b.newQP(transport)
	to := from
	var err error
	if !looped {
		to = b.newQP(transport)
		defer to.Close()
		err = b.aim(to, from.Endpoint())
	}
	defer from.Close()
	err = errors.Join(err, b.aim(from, to.Endpoint()), sendImm(from, to.Endpoint(), 0))
	for range 2 {
		if err == nil {
			_, err = b.cq.Next(context.Background())
		}
	}
	return err
}

// broadcast sends a datagram to each of a few QPs in one post, which only the second time finds them all connected.
func (b *bundle) broadcast() error {
	from := b.newQP("UD")
	defer from.Close()
	err := b.aim(from, verbs.Endpoint{})
	wrs := make([]verbs.SendWR, 4)
	for i := range wrs {
		to := b.newQP("UD")
		defer to.Close()
		err = errors.Join(err, b.aim(to, verbs.Endpoint{}))
		wrs[i] = verbs.SendWR{Opcode: verbs.OpSend, Dest: verbs.Dest{GID: to.Endpoint().GID, QPN: to.Endpoint().QPN, QKey: pair.QKey}}
	}
	for range 2 {
		err = errors.Join(err, from.PostSend(wrs...))
		for i := 0; i < 2*len(wrs) && err == nil; i++ {
			_, err = b.cq.Next(context.Background())
		}
	}
	return err
}

// meet makes QPs, and aims them at those of another process. Each leaves its endpoints in a file.
func (b *bundle) meet(transport string, n int, ours, theirs string) (qps []*provider.QP, peers []verbs.Endpoint, err error) {
	var own []verbs.Endpoint
	for i := range n {
		qps = append(qps, b.newQP(transport))
		own = append(own, qps[i].Endpoint())
	}
	if err := os.WriteFile(ours, must(json.Marshal(own)), 0o600); err != nil {
		return nil, nil, err
	}
	for text := []byte(nil); json.Unmarshal(text, &peers) != nil; text, _ = os.ReadFile(theirs) {
		time.Sleep(10 * time.Millisecond)
	}
	for i, q := range qps {
		err = errors.Join(err, b.aim(q, peers[i]))
	}
	return qps, peers, err
}

// stamp is the time in milliseconds, as an immediate.
func stamp() uint32 { return uint32(time.Now().UnixMilli()) }

// bundleRole is "TRANSPORT QPS OURS THEIRS [beat]". At SIGUSR1 it sends the time on every
// QP, and with beat goes on doing so. It prints every completion.
var bundleRole = testenv.NewRole("bundle", func(args []string) error {
	start := make(chan os.Signal, 1)
	signal.Notify(start, syscall.SIGUSR1)
	b := openBundle()
	qps, peers, err := b.meet(args[0], must(strconv.Atoi(args[1])), args[2], args[3])
	if err != nil {
		return err
	}
	go func() {
		for <-start; ; time.Sleep(50 * time.Millisecond) {
			for i, q := range qps {
				_ = sendImm(q, peers[i], stamp()) // a full queue skips a beat
			}
			if len(args) < 5 {
				<-start
			}
		}
	}()
	fmt.Println("ready")
	for {
		switch wc, err := b.cq.Next(context.Background()); {
		case err != nil:
			fmt.Println("failed:", err)
		case wc.Opcode == verbs.WCSend:
			fmt.Println("sent")
		default:
			fmt.Println("received", wc.Imm)
			_ = qps[0].PostRecv(verbs.RecvWR{SGList: b.inbox})
		}
	}
})

// bundles starts a sender on j.a and a receiver on j.b, and waits until their QPs are ready.
func (j *job) bundles(t *testing.T, transport string, qps int, env []string, mode ...string) (sender, receiver *testenv.Process) {
	dir := t.TempDir()
	a, b, n := filepath.Join(dir, "a"), filepath.Join(dir, "b"), strconv.Itoa(qps)
	sender = j.a.Start(j.a.Role(env, bundleRole, append([]string{transport, n, a, b}, mode...)...))
	receiver = j.b.Start(j.b.Role(env, bundleRole, transport, n, b, a))
	sender.WaitOutput("ready")
	receiver.WaitOutput("ready")
	return sender, receiver
}

// churnRole is "TRANSPORT COUNT [looped]". It makes that many short connections, one after another.
var churnRole = testenv.NewRole("churn", func(args []string) (err error) {
	b := openBundle()
	for i := must(strconv.Atoi(args[1])); i > 0 && err == nil; i-- {
		err = b.exchange(args[0], len(args) > 2)
	}
	return errors.Join(err, b.dev.Close())
})

// ringlessRole is "setup" or "enter". It loses that call of io_uring's once its device is open.
var ringlessRole = testenv.NewRole("ringless", func(args []string) error {
	b := openBundle()
	before := b.dev.IO()
	err := testenv.Refuse(unix.EPERM, map[string]uint32{"setup": unix.SYS_IO_URING_SETUP, "enter": unix.SYS_IO_URING_ENTER}[args[0]])
	if err == nil {
		err = b.broadcast()
	}
	fmt.Println("from", before, "to", b.dev.IO())
	return errors.Join(err, b.dev.Close())
})

// noKeepaliveRole runs a command on a kernel that refuses the times of keepalives,
// as MPTCP does before Linux 6.10.
var noKeepaliveRole = testenv.NewRole("no-keepalive", func(args []string) (err error) {
	for _, option := range []uint32{unix.TCP_KEEPIDLE, unix.TCP_KEEPINTVL, unix.TCP_KEEPCNT} {
		err = errors.Join(err, testenv.Refuse(unix.EOPNOTSUPP, unix.SYS_SETSOCKOPT, [2]uint32{1, unix.IPPROTO_TCP}, [2]uint32{2, option}))
	}
	if err != nil {
		return err
	}
	return syscall.Exec(args[0], args, os.Environ())
})
