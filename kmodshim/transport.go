package kmodshim

import (
	"time"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress/pace"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// transport gives a QP its protocol, and finds links for that. It is called under the group's lock.
type transport interface {
	// begin says that the QP has reached RTR.
	begin()
	// kick says that there may be output: it is to be noted, or dialled for.
	kick(g *progress.Group)
	// check is progress.Owner's.
	check(g *progress.Group, now pace.Instant, late time.Duration) bool
	// end says that the QP is in ERR, or is about to be reset or closed.
	end(g *progress.Group)
	// close follows the last end.
	close(g *progress.Group)
	// connections yields those that are open.
	connections(yield func(*connection) bool)
	// count adds what the QP does not know to its counters.
	count(s *verbs.QPStats)
}

// accepter is a transport that takes TCP connections.
type accepter interface {
	// accept takes the group's lock, and sets the verdict. If that is Accepted it has taken the connection. Otherwise reply is to be sent.
	accept(conn *arrival, reply *framing.Greeting)
}

// newTransport returns that of a new QP. A raw packet QP gets its own from OpenPort, and one on the RoCE wire from usePackets.
func newTransport(q *QP) transport {
	switch {
	case q.kind == unconnected, q.dev.roce != nil:
		return idle{}
	case q.kind == datagram:
		return newDatagrams(q)
	}
	return newConnected(q)
}

// idle is the transport of a work queue, which has nothing to do. Others embed it.
type idle struct{}

func (idle) begin()                                                  {}
func (idle) kick(*progress.Group)                                    {}
func (idle) check(*progress.Group, pace.Instant, time.Duration) bool { return false }
func (idle) end(*progress.Group)                                     {}
func (idle) close(*progress.Group)                                   {}
func (idle) connections(func(*connection) bool)                      {}
func (idle) count(*verbs.QPStats)                                    {}
