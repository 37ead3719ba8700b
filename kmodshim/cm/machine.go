package cm

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
)

// maxMessages is the most that one end ever says: a Request, Ready and
// Disconnect, or a Reply and a Reject or Disconnect.
const maxMessages = 3

// phase is how far one end of a connection has come.
type phase uint8

const (
	requested phase = iota // active: waits for the peer's answer
	replied                // active: waits for the program to ready its QP
	asked                  // passive: waits for the program's answer
	accepted               // passive: waits for the peer to ready its QP
	established
	disconnecting // waits for the peer to agree
	lastSent      // has sent its last message, and waits until the peer has it
	timewait      // disconnected; TimewaitExit is yet to come
	closed
)

var phaseNames = [...]string{
	requested: "waiting for an answer", replied: "answered", asked: "requested", accepted: "accepted",
	established: "established", disconnecting: "disconnecting", lastSent: "over", timewait: "disconnected", closed: "over",
}

func (p phase) String() string { return phaseNames[p] }

// machine is one end of a connection, or of a datagram lookup. It has no
// socket, lock or clock: its methods append to said and events, and its driver
// sends the one, delivers the other and times each phase.
type machine struct {
	phase phase
	space framing.CMSpace
	said  []framing.CMMessage
	heard int // messages
	// ours and theirs are the Request and Reply, whichever way round. Each has
	// Type 0 until it exists.
	ours, theirs    framing.CMMessage
	events          []Event
	wasDisconnected bool
}

func newActive(request framing.CMMessage) machine {
	return machine{phase: requested, space: request.Space, ours: request}
}

func newPassive(request framing.CMMessage) machine {
	m := machine{phase: asked, space: request.Space, theirs: request, heard: 1}
	m.raise(Event{Type: ConnectRequest, Peer: request})
	return m
}

func (m *machine) say(msg framing.CMMessage) {
	msg.Space = m.space
	m.said = append(m.said, msg)
}

func (m *machine) raise(e Event) { m.events = append(m.events, e) }

func (m *machine) lookup() bool { return m.space == framing.CMSpaceUDP }

// open reports whether anything is left to say or hear.
func (m *machine) open() bool { return m.phase < timewait }

func (m *machine) wrongPhase(verb string) error {
	return fault.Invalid("cannot %s a connection that is %v", verb, m.phase)
}

// accept answers the request with reply.
func (m *machine) accept(reply framing.CMMessage) error {
	if m.phase != asked {
		return m.wrongPhase("accept")
	}
	m.ours, m.phase = reply, accepted
	if m.lookup() {
		m.phase = lastSent
	}
	m.say(reply)
	return nil
}

// establish tells the passive end that our QP is ready.
func (m *machine) establish() error {
	switch {
	case m.phase == replied:
		m.phase = established
		m.say(framing.CMMessage{Type: framing.CMReady})
	case m.wasDisconnected:
		// The peer accepted and disconnected before the program looked. It is
		// owed both events, in that order.
	default:
		return m.wrongPhase("establish")
	}
	return nil
}

// notify takes the program's word that data has arrived, in place of Ready.
func (m *machine) notify() error {
	switch m.phase {
	case accepted:
		m.phase = established
		m.raise(Event{Type: Established})
		return nil
	case established:
		return fault.Limit(syscall.EISCONN, "the connection is established already")
	}
	return m.wrongPhase("establish")
}

func (m *machine) reject(reason uint16, data []byte) error {
	if m.phase != asked && m.phase != replied && m.phase != accepted {
		return m.wrongPhase("reject")
	}
	m.phase = lastSent
	m.say(framing.CMMessage{Type: framing.CMReject, Reason: reason, PrivateData: data})
	return nil
}

// disconnect starts to end the connection. As in Linux, it does nothing, and
// is no mistake, when there is none to end.
func (m *machine) disconnect() {
	if m.phase == established || m.phase == accepted {
		m.phase = disconnecting
		m.say(framing.CMMessage{Type: framing.CMDisconnect})
	}
}

// abandon tells the peer, in the way that suits the phase, that the program
// has destroyed its ID.
func (m *machine) abandon() {
	switch m.phase {
	case requested:
		m.phase = lastSent
		m.say(framing.CMMessage{Type: framing.CMReject, Reason: ReasonTimeout})
	case asked, replied:
		m.phase = lastSent
		m.say(framing.CMMessage{Type: framing.CMReject, Reason: ReasonConsumer})
	case timewait:
		m.phase = closed
	default:
		m.disconnect()
	}
}

// receive takes the peer's next message. After an error the caller must
// call lose.
func (m *machine) receive(msg framing.CMMessage) error {
	if !m.open() {
		return nil
	}
	m.heard++
	if msg.Space != m.space || m.heard > maxMessages {
		return errors.New("message does not belong to this connection")
	}
	switch {
	case m.phase == lastSent:
		// It crossed our last word.
		if msg.Type == framing.CMReject || msg.Type == framing.CMDisconnect {
			m.phase = closed
		}
	case msg.Type == framing.CMReply && m.phase == requested:
		m.theirs = msg
		if m.lookup() {
			m.end(Event{Type: Established, Peer: msg})
			break
		}
		m.phase = replied
		m.raise(Event{Type: ConnectResponse, Peer: msg})
	case msg.Type == framing.CMReady && m.phase == accepted:
		return m.notify()
	case msg.Type == framing.CMReady && m.ours.Type == framing.CMReply:
		// Overtaken by notify or disconnect.
	case msg.Type == framing.CMReject && m.phase == disconnecting:
		m.disconnected(Event{})
	case msg.Type == framing.CMReject && m.lookup():
		m.end(Event{Type: Unreachable, Status: lookupRejected, Peer: msg})
	case msg.Type == framing.CMReject:
		m.end(Event{Type: Rejected, Status: int32(msg.Reason), Peer: msg})
	case msg.Type == framing.CMDisconnect && (m.phase == replied || m.phase == established):
		// Linux waits for the program to agree. Agreeing at once spares the
		// peer a long wait for a program that never does.
		m.say(framing.CMMessage{Type: framing.CMDisconnect})
		m.disconnected(Event{})
	case msg.Type == framing.CMDisconnect && m.phase == disconnecting:
		m.disconnected(Event{})
	default:
		return fmt.Errorf("message of type %d came while the connection was %v", msg.Type, m.phase)
	}
	return nil
}

// lose records that the peer will not be heard from again. A process that has
// ended looks as it does on hardware, where its kernel says goodbye for it.
func (m *machine) lose(cause error) {
	e := Event{Type: Unreachable, Cause: cause}
	errno := syscall.EPROTO
	errors.As(cause, &errno)
	gone, closedPort := errors.Is(cause, ErrPeerGone), errors.Is(cause, ErrNoListener)
	if !gone && !closedPort {
		e.Status = errnoStatus(errno)
	}
	switch {
	case !m.open():
	case m.phase == lastSent:
		m.phase = closed
	case m.phase == established || m.phase == disconnecting:
		m.disconnected(e)
	case e.Status != 0:
		m.end(e)
	case m.lookup() && closedPort:
		m.end(Event{Type: Unreachable, Status: lookupNoListener, Cause: cause})
	case m.lookup():
		m.end(Event{Type: Unreachable, Status: lookupRejected, Cause: cause})
	case closedPort:
		m.end(Event{Type: Rejected, Status: ReasonNoListener, Cause: cause})
	default:
		m.end(Event{Type: Rejected, Status: ReasonConsumer, Cause: cause})
	}
}

// expire ends a phase whose time is up.
func (m *machine) expire() {
	if m.phase == timewait {
		m.end(Event{Type: TimewaitExit})
		return
	}
	m.lose(ErrSilent)
}

func (m *machine) disconnected(e Event) {
	e.Type = Disconnected
	m.phase, m.wasDisconnected = timewait, true
	m.raise(e)
}

func (m *machine) end(e Event) {
	m.phase = closed
	m.raise(e)
}
