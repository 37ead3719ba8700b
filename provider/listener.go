package provider

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/notify"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

// Listener takes connections from Go and C programs at an rdma_cm port.
type Listener struct {
	object
	pd       *PD
	id       *cm.ID
	requests notify.Queue[*ConnRequest]

	mu    sync.Mutex
	conns map[*cm.ID]*Conn // that may have more events
}

// Listen listens at "host:port". No host means every address, and port 0 a free
// one. The port is one of rdma_cm's, and no TCP port. The context bounds the
// lookup of the host alone.
func (pd *PD) Listen(ctx context.Context, address string) (*Listener, error) {
	l := &Listener{pd: pd, conns: map[*cm.ID]*Conn{}}
	l.id = pd.dev.manager.NewID(framing.CMSpaceTCP, l.handle)
	at, err := pd.dev.lookup(ctx, address)
	if err == nil {
		err = pd.dev.create(&l.object, kindListener, []*object{&pd.object}, func() (func() error, error) {
			return always(l.stop), firstError(func() error { return l.id.Bind(at) }, l.id.Listen)
		})
	}
	if err != nil {
		l.id.Close()
		return nil, fmt.Errorf("listen at %s: %w", address, err)
	}
	return l, nil
}

func (l *Listener) handle(e cm.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e.Type == cm.ConnectRequest {
		c := newConn()
		c.id, c.peerData, l.conns[e.ID] = e.ID, e.Peer.PrivateData, c
		l.requests.Push(&ConnRequest{listener: l, conn: c})
	} else if c := l.conns[e.ID]; c != nil {
		c.hear(e)
	}
}

func (l *Listener) forget(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.conns, c.id)
}

func (l *Listener) stop() {
	l.id.Close()
	var unseen []*ConnRequest
	l.requests.Remove(func(r *ConnRequest) bool {
		unseen = append(unseen, r)
		return true
	})
	l.requests.Close()
	for _, r := range unseen {
		_ = r.Reject(nil)
	}
}

// Addr returns the address and port that l listens at.
func (l *Listener) Addr() netip.AddrPort { return l.id.Route().Local }

// Accept waits for a request and accepts it. It passes over diallers that have
// given up or died meanwhile.
func (l *Listener) Accept(ctx context.Context, attr ConnAttr) (*Conn, error) {
	for {
		r, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		if c, err := r.Accept(ctx, attr); !errors.Is(err, errDiallerGone) {
			return c, err
		}
	}
}

// Next waits for a request, which the caller must accept or reject.
func (l *Listener) Next(ctx context.Context) (*ConnRequest, error) {
	r, err := l.requests.Wait(ctx)
	if err == nil {
		r.conn.id.Seen()
	}
	return r, err
}

// Close frees the port, and rejects the requests that wait. Connections stay.
func (l *Listener) Close() error { return l.close() }

var errDiallerGone = errors.New("the dialler has gone")

// ConnRequest is a dialler that awaits an answer.
type ConnRequest struct {
	listener *Listener
	conn     *Conn
	answer   sync.Once
}

// PrivateData returns what the dialler sent.
func (r *ConnRequest) PrivateData() []byte { return r.conn.peerData }

// RemoteAddr returns the dialler's address and rdma_cm port.
func (r *ConnRequest) RemoteAddr() netip.AddrPort { return r.conn.RemoteAddr() }

func (r *ConnRequest) once(answer func() error) error {
	err := ErrClosed
	r.answer.Do(func() { err = answer() })
	return err
}

// Accept creates a QP in the listener's domain, and waits until the dialler's is ready.
func (r *ConnRequest) Accept(ctx context.Context, attr ConnAttr) (*Conn, error) {
	c, l := r.conn, r.listener
	return made(c, r.once(func() error {
		err := c.finish(l.pd, r.accept(ctx, attr))
		go func() {
			if err == nil {
				<-c.done
			}
			l.forget(c)
		}()
		return err
	}))
}

func (r *ConnRequest) accept(ctx context.Context, attr ConnAttr) error {
	c := r.conn
	if err := firstError(func() error { return c.createQP(r.listener.pd, attr) }, c.ready); err != nil {
		return err
	}
	err := c.id.Accept(c.params(attr))
	if err != nil && len(c.events) == 0 {
		return err
	}
	if err = c.expect(ctx, cm.Established)(); err != nil && ctx.Err() == nil {
		return fmt.Errorf("%w: %w", errDiallerGone, err)
	}
	return err
}

// Reject refuses the request, with up to 148 bytes for the dialler.
func (r *ConnRequest) Reject(privateData []byte) error {
	return r.once(func() error {
		defer r.listener.forget(r.conn)
		defer r.conn.id.Close()
		return r.conn.id.Reject(cm.ReasonConsumer, privateData)
	})
}
