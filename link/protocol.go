package link

// Protocol is a QP's end of one link.
type Protocol interface {
	// Receive consumes bytes, which may stop anywhere, and does not keep them. It stops short while a
	// message must wait, and is offered the rest again. An error ends the link.
	Receive(p []byte) (n int, err error)
	// Urgency says whether Fill has anything to add.
	Urgency() Urgency
	// Fill adds to out, which must all be sent before the next Fill.
	Fill(out *Output)
	// Sent says that it has been.
	Sent()
}

// Placer is a Protocol that can have long payloads read straight to where they belong.
type Placer interface {
	// Bulk reports whether such payloads are arriving, without which Target has nothing to say.
	Bulk() bool
	// Target appends the memory where the next bytes belong, if any. With little, few bytes should be read beyond it.
	Target(parts [][]byte) (_ [][]byte, little bool)
	// Placed accounts for n bytes that were read into a Target.
	Placed(n int)
}

// Prober is a Protocol with frames that change nothing, which show TCP that an earlier segment was lost.
type Prober interface {
	// OnProbe has heard called, inside Receive, when the peer asks for one. It reports whether the peer may be asked.
	OnProbe(heard func()) (asks bool)
	// Probe adds one to an empty batch. With ask, it asks for one in return.
	Probe(out *Output, ask bool)
}

// Urgency says how soon a protocol's output should leave.
type Urgency uint8

// The urgencies, in rising order.
const (
	Nothing   Urgency = iota
	LazyAck           // an acknowledgement that nobody waits for
	WantedAck         // one that the peer's program may be polling for
	Frames            // requests, responses or refusals
)
