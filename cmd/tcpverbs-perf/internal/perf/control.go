package perf

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	controlMagic = "tvp1"
	maxControl   = 1 << 20
)

var errPeerGone = errors.New("the other end has gone")

// message is what the two ends say on their control connection. The server
// answers a Spec with its Place, and a Batch with one message when it is ready and
// another when it is done. A client with a key first asks for TLS, which starts
// after the server's empty answer.
type message struct {
	TLS   bool          `json:"tls,omitempty"`
	Spec  *Spec         `json:"spec,omitempty"`
	Place *place        `json:"place,omitempty"`
	Batch int           `json:"batch,omitempty"`
	CPU   time.Duration `json:"cpu_ns,omitempty"`
	Error string        `json:"error,omitempty"`
}

// place is where an end can be reached.
type place struct {
	QPs  []verbs.Endpoint `json:"qps"`
	Addr uint64           `json:"addr"`
	RKey uint32           `json:"rkey"`
}

// control frames each message by its length, and reads no further: the baseline
// uses the same socket between messages.
type control struct {
	*net.TCPConn
	text io.ReadWriter // carries the messages: the socket itself, or TLS on it
}

func (c control) send(m message) error {
	body, err := json.Marshal(m)
	if err == nil {
		_, err = c.text.Write(append(binary.BigEndian.AppendUint32([]byte(controlMagic), uint32(len(body))), body...))
	}
	return err
}

func (c control) receive() (m message, err error) {
	var head [8]byte
	if _, err := io.ReadFull(c.text, head[:]); err != nil {
		return m, fmt.Errorf("%w: %w", errPeerGone, err)
	}
	size := binary.BigEndian.Uint32(head[4:])
	if string(head[:4]) != controlMagic || size > maxControl {
		return m, errors.New("the other end is not tcpverbs-perf")
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(c.text, body); err != nil {
		return m, fmt.Errorf("%w: %w", errPeerGone, err)
	}
	if err = json.Unmarshal(body, &m); err == nil && m.Error != "" {
		err = fmt.Errorf("at the other end: %.500s", m.Error)
	}
	return m, err
}

func (c control) ask(m message) (message, error) {
	if err := c.send(m); err != nil {
		return message{}, err
	}
	return c.receive()
}

// watch returns a context that ends when the other end hangs up, since a wait for
// its next message would otherwise be for ever.
func (c control) watch(parent context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	context.AfterFunc(parent, func() { _ = c.Close() })
	go func() {
		for tick := time.Tick(250 * time.Millisecond); ctx.Err() == nil; <-tick {
			err := c.raw(func(fd int) error {
				if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0); n > 0 {
					return io.EOF
				}
				return nil
			})
			if err != nil {
				cancel(errPeerGone)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

func (c control) raw(f func(fd int) error) error {
	conn, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	err = conn.Control(func(fd uintptr) { result = f(int(fd)) })
	return errors.Join(err, result)
}

func cpuTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // fails only for an unknown clock
	return time.Duration(t.Nano())
}
