package stat

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/process"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// SocketPrefix starts the name of every process's socket. Its pid follows, then
// a slash and a random word, so that nobody can take the name first.
const SocketPrefix = "@tcpverbs/stat/"

// writeLimit is how long a reader has to take its answer.
const writeLimit = 10 * time.Second

// A Source is an open device. Snapshot is called from another goroutine, and
// may be running, or about to, when the Source is unregistered.
type Source interface {
	Snapshot() Snapshot
	Inject(rules string) error
}

// An Order may follow the answer. It is answered in turn by one with Error set, if there was one.
type Order struct {
	Inject string `json:"inject,omitempty"`
	Error  string `json:"error,omitempty"`
}

// AlsoInject takes the orders for what is no device.
var AlsoInject atomic.Pointer[func(rules string) error]

// A Snapshot is the state of a device at one moment.
type Snapshot struct {
	Device, Addr, IO string
	Traffic          Traffic
	QPs              []verbs.QPStats
	Flows            []Flow
	BadPackets       uint64
}

// registry is the process's sources. The listener is open while it has any.
var registry struct {
	sync.Mutex
	sources  []*Source
	listener *fds.Socket
}

// Register makes s visible to "tcpverbs stat" until unregister is called. It
// costs one descriptor for the whole process, and no time until somebody asks.
// If there can be no socket, the process merely stays unseen.
func Register(s Source) (unregister func()) {
	registry.Lock()
	defer registry.Unlock()
	registry.sources = append(registry.sources, &s)
	if registry.listener == nil {
		name := fmt.Sprintf("%s%d/%s", SocketPrefix, os.Getpid(), rand.Text())
		if l, err := fds.ListenUnix(&unix.SockaddrUnix{Name: name}); err == nil {
			registry.listener = l
			go l.ServeUnix(answer)
		}
	}
	return func() {
		registry.Lock()
		defer registry.Unlock()
		registry.sources = slices.DeleteFunc(registry.sources, func(other *Source) bool { return other == &s })
		if len(registry.sources) == 0 && registry.listener != nil {
			_ = registry.listener.Close()
			registry.listener = nil
		}
	}
}

// mayRead reports whether the peer of a connection is our own user or root.
func mayRead(fd int) bool {
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && peer.Uid == 0 || fds.SameUser(fd)
}

func answer(fd int) {
	conn := fds.NewSocket(fd)
	defer conn.Close()
	if !mayRead(fd) {
		return
	}
	registry.Lock()
	sources := slices.Clone(registry.sources)
	registry.Unlock() // a device may hold its own lock while it unregisters

	p := Process{PID: os.Getpid(), Command: process.Command(), Devices: []Device{}}
	for _, s := range sources {
		p.Devices = append(p.Devices, newDevice((*s).Snapshot()))
	}
	const longestOrder = 64 << 10
	var order, reply Order
	if conn.SetDeadline(time.Now().Add(writeLimit)) != nil || json.NewEncoder(conn).Encode(p) != nil ||
		json.NewDecoder(io.LimitReader(conn, longestOrder)).Decode(&order) != nil {
		return // the reader reports a short answer
	}
	var err error
	for _, s := range sources {
		err = cmp.Or(err, (*s).Inject(order.Inject))
	}
	if also := AlsoInject.Load(); also != nil {
		err = cmp.Or(err, (*also)(order.Inject))
	}
	if err != nil {
		reply.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(reply)
}
