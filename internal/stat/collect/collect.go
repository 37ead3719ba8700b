// Package collect finds the processes that have a device open, and reads them.
package collect

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/stat"
)

// Anyone can listen under a name like ours, so an answer is bounded in time
// and in size. A full device takes about 8 MiB.
const (
	answerTime = 3 * time.Second
	answerSize = 128 << 20
	atOnce     = 16
)

// A Report is what "tcpverbs stat --json" prints.
type Report struct {
	Time      time.Time      `json:"time"`
	Processes []stat.Process `json:"processes"`
	Unread    []Unread       `json:"unread"`
}

// Unread is a process that has a device open and could not be read.
type Unread struct {
	PID    int    `json:"pid"`
	Reason string `json:"reason"`
}

// All reads every process that this user may, in whichever network namespace.
func All() (Report, error) {
	sockets, err := allSockets()
	return read(sockets, nil), err
}

// Here is All for this network namespace alone.
func Here() Report {
	sockets, _ := socketsIn(self) // without /proc there are none
	return read(sockets, nil)
}

// One reads one process. It is an error if that fails.
func One(pid int) (Report, error) { return one(pid, nil) }

// Inject gives one process rules for faults.
func Inject(pid int, rules string) error {
	_, err := one(pid, &stat.Order{Inject: rules})
	return err
}

func one(pid int, order *stat.Order) (Report, error) {
	sockets, err := socketsOf(pid)
	if err != nil {
		return Report{}, err
	}
	r := read(sockets, order)
	switch {
	case len(r.Processes) > 0:
		return r, nil
	case len(r.Unread) > 0:
		return r, fmt.Errorf("process %d: %s", pid, r.Unread[0].Reason)
	}
	return r, fmt.Errorf("process %d has no tcpverbs device in use", pid)
}

func read(sockets []socket, order *stat.Order) Report {
	processes, errs := make([]stat.Process, len(sockets)), make([]error, len(sockets))
	var wg sync.WaitGroup
	turns := make(chan struct{}, atOnce)
	for i, s := range sockets {
		turns <- struct{}{}
		wg.Go(func() {
			processes[i], errs[i] = s.ask(order)
			<-turns
		})
	}
	wg.Wait()

	r := Report{Time: time.Now(), Processes: []stat.Process{}, Unread: []Unread{}}
	for i, p := range processes {
		switch {
		case errors.Is(errs[i], errGone):
		case errs[i] != nil:
			r.Unread = append(r.Unread, Unread{p.PID, errs[i].Error()})
		default:
			r.Processes = append(r.Processes, p)
		}
	}
	slices.SortFunc(r.Processes, func(a, b stat.Process) int { return cmp.Compare(a.PID, b.PID) })
	return r
}

// errGone means that there is no process to report on after all.
var errGone = errors.New("gone")

// ask reads a process. The PID is set even with an error. It and the UID come
// from the kernel, not from the answer.
func (s socket) ask(order *stat.Order) (stat.Process, error) {
	p := stat.Process{PID: s.innerPID}
	conn, err := s.dial()
	if errors.Is(err, syscall.ECONNREFUSED) {
		return p, errGone
	}
	if err != nil {
		return p, err
	}
	defer conn.Close()
	peer, err := peerOf(conn)
	if err != nil {
		return p, err
	}
	pid := cmp.Or(int(peer.Pid), s.innerPID) // 0 from outside our PID namespace
	if s.wantPID != 0 && pid != s.wantPID {
		return p, errGone
	}
	if me := os.Geteuid(); me != 0 && me != int(peer.Uid) {
		return stat.Process{PID: pid}, fmt.Errorf("it belongs to user %d, and only that user or root can read it", peer.Uid)
	}

	if err = conn.SetDeadline(time.Now().Add(answerTime)); err == nil {
		err = json.NewDecoder(io.LimitReader(conn, answerSize)).Decode(&p)
	}
	p.PID, p.UID = pid, peer.Uid
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return p, fmt.Errorf("no answer within %v: is it stopped?", answerTime)
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET):
		return p, fmt.Errorf("it is ending, or is in a user namespace that does not know this user (try nsenter -U -n -t %d)", pid)
	case err != nil:
		return p, fmt.Errorf("bad answer: %w", err)
	}
	for _, d := range p.Devices {
		slices.SortFunc(d.QPs, func(a, b stat.QP) int { return cmp.Compare(a.QPN, b.QPN) })
	}
	if order == nil {
		return p, nil
	}
	var reply stat.Order
	if json.NewEncoder(conn).Encode(order) != nil || json.NewDecoder(io.LimitReader(conn, answerSize)).Decode(&reply) != nil {
		return p, errors.New("it is ending, or its release of tcpverbs takes no faults")
	}
	if reply.Error != "" {
		return p, errors.New(reply.Error)
	}
	return p, nil
}

func peerOf(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return peer, cmp.Or(controlErr, err)
}
