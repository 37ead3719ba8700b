// Package progress decides who does a device's I/O and when, and does it: it answers the doorbells,
// moves each QP's bytes between a link.Protocol and a link.Link, and wakes those who wait for completions.
//
// Completion queues that share a QP form a Group, with those QPs and their connections. A group
// has one lock, and groups share none on the data path. The lock order is Engine.mu, then one
// group (two only while they merge), then an SRQ, a key table, a worker or an event queue.
//
// It is no promised API, and may change in any release.
package progress

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/qp/check"
)

// Config is what an Engine is made with.
type Config struct {
	Checker    *check.Checker // or nil
	Log        *diag.Logger
	Uring      bool          // batch system calls on io_uring
	CheckEvery time.Duration // for Owner.Check
	Overran    func(cqOwner any)
}

// Engine drives the groups of one device.
type Engine struct {
	config     Config
	log        *diag.Logger
	workspaces atomic.Pointer[workspaces]
	exiting    atomic.Bool  // nothing may be held back any more
	closing    atomic.Int32 // connections whose last bytes have not been delivered
	inUse      inUse

	largeBatches atomic.Int32 // that wait for room

	mu     sync.Mutex
	groups map[*Group]struct{}
}

// New returns an engine with no CQs.
func New(c Config) *Engine {
	e := &Engine{config: c, log: c.Log, groups: map[*Group]struct{}{}}
	e.workspaces.Store(plainWorkspaces)
	if c.Uring {
		e.workspaces.Store(uringWorkspaces)
	}
	return e
}

// Uring reports whether io_uring is still in use.
func (e *Engine) Uring() bool { return e.workspaces.Load().uring }

// StopHolding makes all output leave at once from now on, for a process that is ending.
func (e *Engine) StopHolding() { e.exiting.Store(true) }

// Closing reports whether some closed connection has bytes still to deliver.
func (e *Engine) Closing() bool { return e.closing.Load() > 0 }

// Drain sends all that waits, and reports whether every connection is then done.
func (e *Engine) Drain(done func(*Conn) bool) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	all := true
	for g := range e.groups {
		g.Lock()
		g.lease.giveBack()
		for _, l := range g.conns {
			all = all && done(l)
		}
		g.Unlock()
	}
	return all
}
