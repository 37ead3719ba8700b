package ucma

import (
	"container/list"

	"github.com/tcpverbs/tcpverbs/internal/notify"
)

// event waits in a channel.
type event struct {
	resp    eventResp
	owner   *identifier // whose count it goes on: for a request, the listener
	request *identifier // the new identifier of a ConnectRequest
	group   *membership // of a MulticastJoin
	place   *list.Element
}

// eventQueue holds a channel's events. Each is also on its owner's list, so that
// withdrawing it costs the same however many others wait. The server's lock
// guards it.
type eventQueue struct {
	order  list.List              // of *event
	tokens notify.Queue[struct{}] // one for each
}

func (q *eventQueue) push(e *event) {
	e.place = q.order.PushBack(e)
	e.owner.untaken = append(e.owner.untaken, e)
	q.tokens.Push(struct{}{})
}

// take spends a token that the program has read on the oldest event.
func (q *eventQueue) take() (*event, bool) {
	if _, ok := q.tokens.Take(); !ok {
		return nil, false
	}
	e := q.order.Remove(q.order.Front()).(*event)
	e.owner.untaken[0] = nil
	e.owner.untaken = e.owner.untaken[1:]
	return e, true
}

// remove drops an event that its owner no longer lists, and takes back its token
// unless the program has read that.
func (q *eventQueue) remove(e *event) {
	q.order.Remove(e.place)
	q.tokens.Take()
	q.tokens.Claim()
}
