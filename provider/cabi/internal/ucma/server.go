// Package ucma answers the commands that librdmacm writes to
// /dev/infiniband/rdma_cm, as Linux's driver of that name would. It translates
// between them and package cm, and keeps the handles and event queues.
package ucma

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
)

// Memory is the program's memory, into which commands point.
type Memory interface {
	Read(addr uint64, p []byte) error
	Write(addr uint64, p []byte) error
}

// Server serves every event channel of a process. It is safe for concurrent use.
type Server struct {
	Trace *trace.Writer // or nil

	manager *cm.Manager
	guids   []uint64 // by which librdmacm finds each of the manager's devices among those of libibverbs
	memory  Memory
	log     *diag.Logger

	// mu is taken by the manager's event handler, so the manager is never
	// called while it is held.
	mu       sync.Mutex
	channels map[int]*channel // by descriptor
	ids      handles[*identifier]
	groups   handles[*membership]
	byID     map[*cm.ID]*identifier
}

// channel is one opening of the device file.
type channel struct {
	events eventQueue
	ids    map[*identifier]struct{}
}

// identifier is librdmacm's view of an ID.
type identifier struct {
	*cm.ID
	handle   uint32
	uid      uint64   // librdmacm's pointer; 0 for a request until it is accepted
	channel  *channel // nil for a request until its event is taken, and once destroyed
	reported uint32   // events handed out, which librdmacm waits to see acknowledged
	groups   map[*membership]struct{}
	untaken  []*event // in its channel, oldest first
}

// membership is an identifier's place in a multicast group.
type membership struct {
	owner    *identifier
	handle   uint32
	reported uint32
}

// New returns a server with no channel open.
func New(manager *cm.Manager, guids []uint64, memory Memory, log *diag.Logger) *Server {
	return &Server{
		manager: manager, guids: guids, memory: memory, log: log,
		channels: map[int]*channel{}, byID: map[*cm.ID]*identifier{},
	}
}

// Open makes an event channel and returns its descriptor, a semaphore eventfd
// that holds one token for each event. Read a token before each GET_EVENT, and
// start again if that fails with EAGAIN: the event was withdrawn meanwhile.
func (s *Server) Open() (int, error) {
	ch := &channel{ids: map[*identifier]struct{}{}}
	fd, err := ch.events.tokens.FD()
	if err != nil {
		return -1, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.channels[fd] = ch
	return fd, nil
}

// Close destroys a channel's identifiers and closes its descriptor.
func (s *Server) Close(fd int) error {
	s.mu.Lock()
	ch := s.channels[fd]
	delete(s.channels, fd)
	var left []*identifier
	if ch != nil {
		for id := range ch.ids {
			left = append(left, id)
		}
	}
	s.mu.Unlock()
	if ch == nil {
		return syscall.EBADF
	}
	for _, id := range left {
		s.destroy(id)
	}
	ch.events.tokens.Close()
	return nil
}

// call is one command on its way through.
type call struct {
	*Server
	channel *channel
	header  header
	body    []byte
}

type command struct {
	name string // of the librdmacm function that people will know it by
	run  func(*call) error
}

// decoding makes a command of a function that takes its arguments as a struct.
func decoding[T any](name string, run func(*call, *T) error) command {
	return command{name, func(c *call) error {
		var args T
		if _, err := binary.Decode(c.body, binary.NativeEndian, &args); err != nil {
			return fault.Invalid("the command is %d bytes long, not %d", len(c.body), binary.Size(args))
		}
		return run(c, &args)
	}}
}

// Write carries out one command. An error wraps the errno that Linux would give.
func (s *Server) Write(fd int, p []byte) error {
	s.mu.Lock()
	c := call{Server: s, channel: s.channels[fd]}
	s.mu.Unlock()
	if c.channel == nil {
		return syscall.EBADF
	}
	n, err := binary.Decode(p, binary.NativeEndian, &c.header)
	if err != nil || n+int(c.header.In) > len(p) {
		return fault.Invalid("rdma_cm: a command of %d bytes is cut short", len(p))
	}
	c.body = p[n : n+int(c.header.In)]
	cmd, ok := commands[c.header.Cmd]
	if !ok {
		return fault.Limit(syscall.ENOSYS, "rdma_cm: command %d is not supported", c.header.Cmd)
	}
	err = cmd.run(&c)
	if c.header.Cmd != cmdGetEvent {
		s.Trace.Notef("%s = %v", cmd.name, cmp.Or(err, errNone))
	}
	if err == nil || errors.Is(err, errNoEvent) {
		return err
	}
	return fmt.Errorf("%s: %w", cmd.name, err)
}

// checkRoom refuses a command whose answer could not be stored, before it does
// anything. The answer has size bytes, of which older libraries lack the last
// optional.
func (c *call) checkRoom(addr uint64, size, optional int) error {
	switch {
	case int(c.header.Out) < size-optional:
		return fault.New(syscall.ENOSPC, "%d bytes are too few for the answer", c.header.Out)
	case addr == 0:
		return fault.New(syscall.EFAULT, "there is nowhere to put the answer")
	}
	return nil
}

// respond stores as much of resp as there is room for.
func (c *call) respond(addr uint64, resp any) error {
	p, err := binary.Append(nil, binary.NativeEndian, resp)
	if err != nil {
		return err
	}
	return c.memory.Write(addr, p[:min(len(p), int(c.header.Out))])
}

// find returns the identifier that has a handle on the call's channel.
func (c *call) find(handle uint32) (*identifier, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	id := c.ids.get(handle)
	if id == nil || id.channel == nil {
		return nil, fault.New(syscall.ENOENT, "there is no id %d", handle)
	}
	if id.channel != c.channel {
		return nil, fault.Invalid("id %d belongs to another event channel", handle)
	}
	return id, nil
}

// with calls f on the identifier that has a handle.
func (c *call) with(handle uint32, f func(*identifier) error) error {
	id, err := c.find(handle)
	if err != nil {
		return err
	}
	return f(id)
}

// handles numbers objects, reusing numbers: librdmacm indexes a table by them.
type handles[T comparable] struct {
	objects []T
	free    []uint32
}

func (h *handles[T]) add(object T) uint32 {
	if n := len(h.free); n > 0 {
		handle := h.free[n-1]
		h.free, h.objects[handle] = h.free[:n-1], object
		return handle
	}
	h.objects = append(h.objects, object)
	return uint32(len(h.objects) - 1)
}

func (h *handles[T]) get(handle uint32) (object T) {
	if uint64(handle) < uint64(len(h.objects)) {
		object = h.objects[handle]
	}
	return object
}

// remove frees a handle if it is still object's.
func (h *handles[T]) remove(handle uint32, object T) {
	if h.get(handle) == object {
		var none T
		h.objects[handle], h.free = none, append(h.free, handle)
	}
}

var errNone = errors.New("ok")
