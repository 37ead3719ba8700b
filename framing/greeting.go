package framing

import (
	"encoding/binary"
	"fmt"
	"io"
	"strconv"
)

const (
	// PreambleSize is the length of an encoded Preamble.
	PreambleSize = 8
	// GreetingSize is the length of a Greeting to which no feature adds.
	GreetingSize = 56
	// MaxGreetingSize bounds the greetings of later versions, whose extra
	// bytes are skipped.
	MaxGreetingSize = 1024

	magic       = "TCPV"
	preambleTLS = 1 << 0
	maxQPN      = 1<<24 - 1
)

// Preamble opens each direction of a connection, in clear.
type Preamble struct {
	TLS bool // the sender has a key, and will speak only TLS from here on
}

// Append appends the encoded preamble to b.
func (p Preamble) Append(b []byte) []byte {
	var flags byte
	if p.TLS {
		flags = preambleTLS
	}
	return append(append(b, magic...), Version, flags, 0, 0)
}

// ReadPreamble reads exactly one preamble. It carries the newest version that
// its sender speaks, and the lower of the two sides' versions is used.
func ReadPreamble(r io.Reader) (Preamble, error) {
	var b [PreambleSize]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return Preamble{}, err
	}
	if string(b[:4]) != magic {
		return Preamble{}, malformed("it starts with %q", b[:])
	}
	if b[4] < Version {
		return Preamble{}, fmt.Errorf("%w %d", ErrVersion, b[4])
	}
	return Preamble{TLS: b[5]&preambleTLS != 0}, nil
}

// Kind says what a connection carries.
type Kind uint8

// The kinds of connection.
const (
	KindRC    Kind = 1
	KindUC    Kind = 2
	KindUD    Kind = 3
	KindCM    Kind = 4 // connection manager messages
	KindProbe Kind = 5 // nothing: the answer shows that the path and the key work
	KindXRC   Kind = 6
)

func (k Kind) String() string {
	if names := [...]string{"RC", "UC", "UD", "CM", "probe", "XRC"}; k >= KindRC && int(k) <= len(names) {
		return names[k-1]
	}
	return "Kind(" + strconv.Itoa(int(k)) + ")"
}

// Verdict is the answer to a greeting. After any but Accepted, the connection
// closes. One that is not known here means the same as Gone.
type Verdict uint8

// The verdicts.
const (
	Offered     Verdict = 0 // this greeting is the dialler's, and no answer
	Accepted    Verdict = 1
	NotYet      Verdict = 2 // dial again shortly
	Gone        Verdict = 3 // no such QP or session, or the QP has failed
	WrongPeer   Verdict = 4 // the QP is of another kind, or aimed at someone else
	NotAdmitted Verdict = 5 // the receiver takes no such connection from the dialler's address
)

// Position is a place in a sequence of messages: a byte of one of them.
type Position struct {
	MSN    MSN
	Offset uint32
}

// The features.
const (
	// FeatureSharedMemory is FeatureRings with an earlier layout. It is always declined.
	FeatureSharedMemory = 1 << 0
	// FeatureDeepReads raises MaxReads to MaxDeepReads, each way.
	FeatureDeepReads = 1 << 1
	// FeatureToken has the dialler known by a Token, in place of its address.
	FeatureToken = 1 << 2
	// FeatureEcho has the answer to a probe say which addresses its connection has at that end.
	FeatureEcho = 1 << 3
	// FeatureFlush allows OpFlush.
	FeatureFlush = 1 << 4
	// FeatureDetail has greetings give some of the QP's attributes, and refusals their causes.
	FeatureDetail = 1 << 5
	// FeatureRings moves the frames to shared memory, and closes the connection after the answer.
	FeatureRings = 1 << 6
	// FeatureProbes allows OpProbe, and on a connection manager's stream an OpCM with no payload.
	FeatureProbes = 1 << 7
	// FeatureLanes lets further connections join this one, up to Lanes in all.
	FeatureLanes = 1 << 8
	// FeatureJoin makes this connection a further lane of the one that has its Epoch.
	FeatureJoin = 1 << 9
)

// Token is what the connection manager gives two QPs between which an address is translated.
type Token [16]byte

// Ticket lets the other end fetch a dialler's shared memory. Its parts are random.
type Ticket struct {
	Name  [16]byte // of the dialler's Unix socket
	Claim [16]byte // what the other end shows there
	Proof [16]byte // what comes back with the memory
}

// extras returns the fields that the greeting's features add, in their order on the wire.
func (g *Greeting) extras() (fields []*[16]byte) {
	offer := g.Verdict == Offered
	if offer && g.Features&FeatureSharedMemory != 0 {
		fields = append(fields, &g.Ticket.Name, &g.Ticket.Claim, &g.Ticket.Proof)
	}
	if offer && g.Features&FeatureToken != 0 {
		fields = append(fields, (*[16]byte)(&g.Token))
	}
	if offer && g.Features&FeatureRings != 0 {
		fields = append(fields, &g.Ticket.Name, &g.Ticket.Claim, &g.Ticket.Proof)
	}
	if g.Verdict == Accepted && g.Features&FeatureEcho != 0 {
		fields = append(fields, &g.SeenFrom, &g.SeenAt)
	}
	return fields
}

// Greeting says who is calling whom, and where each left off.
type Greeting struct {
	Kind     Kind
	Verdict  Verdict
	Features uint32 // the answer keeps those that it takes up

	SrcQPN uint32 // the sender's QP
	DstQPN uint32

	// Session is the sender's random, non-zero name for its side of the
	// session. PeerSession is the other side's, or 0 if it is not known yet.
	Session     uint64
	PeerSession uint64
	// Epoch orders the connections of a session. A greeting binds only if its
	// epoch is above that of the last one that did.
	Epoch uint32

	// Requests is the next request byte that the sender expects. Responses is
	// its own oldest unfinished request, and how much of the response it has.
	Requests  Position
	Responses Position

	// With FeatureDetail, the sender's path_mtu and max_dest_rd_atomic; and in a WrongPeer, the QP
	// that it is aimed at, if that is at the dialler's address.
	PathMTU, Serves uint8
	AimedAt         uint32
	Lanes           uint8 // with FeatureLanes

	Ticket Ticket // sent with an offer of FeatureRings or FeatureSharedMemory
	Token  Token  // and of FeatureToken
	// With FeatureEcho, an answer has the source and destination of the connection as it arrived.
	SeenFrom, SeenAt [16]byte
}

// Append appends the encoded greeting to b.
func (g Greeting) Append(b []byte) []byte {
	be := binary.BigEndian
	var extra []byte
	for _, field := range g.extras() {
		extra = append(extra, field[:]...)
	}
	b = be.AppendUint16(b, uint16(GreetingSize+len(extra)))
	b = append(b, Version, byte(g.Kind), byte(g.Verdict), g.PathMTU, g.Serves, g.Lanes)
	b = be.AppendUint32(b, g.Features)
	b = be.AppendUint32(b, g.SrcQPN)
	b = be.AppendUint32(b, g.DstQPN)
	b = be.AppendUint32(b, g.Epoch)
	b = be.AppendUint64(b, g.Session)
	b = be.AppendUint64(b, g.PeerSession)
	b = be.AppendUint16(b, uint16(g.Requests.MSN))
	b = be.AppendUint16(b, uint16(g.Responses.MSN))
	b = be.AppendUint32(b, g.Requests.Offset)
	b = be.AppendUint32(b, g.Responses.Offset)
	return append(be.AppendUint32(b, g.AimedAt), extra...)
}

// ReadGreeting reads exactly one greeting.
func ReadGreeting(r io.Reader) (Greeting, error) {
	be := binary.BigEndian
	var length [2]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return Greeting{}, err
	}
	n := be.Uint16(length[:])
	if n < GreetingSize || n > MaxGreetingSize {
		return Greeting{}, malformed("a greeting of %d bytes", n)
	}
	b := make([]byte, n)
	if err := readRest(r, b[len(length):]); err != nil {
		return Greeting{}, err
	}
	if b[2] < Version {
		return Greeting{}, fmt.Errorf("%w %d", ErrVersion, b[2])
	}
	g := Greeting{
		Kind: Kind(b[3]), Verdict: Verdict(b[4]), Features: be.Uint32(b[8:]),
		SrcQPN: be.Uint32(b[12:]), DstQPN: be.Uint32(b[16:]), Epoch: be.Uint32(b[20:]),
		Session: be.Uint64(b[24:]), PeerSession: be.Uint64(b[32:]),
		Requests:  Position{MSN(be.Uint16(b[40:])), be.Uint32(b[44:])},
		Responses: Position{MSN(be.Uint16(b[42:])), be.Uint32(b[48:])},
	}
	if g.Features&FeatureDetail != 0 {
		g.PathMTU, g.Serves, g.AimedAt = b[5], b[6], be.Uint32(b[52:])
	}
	if g.Features&FeatureLanes != 0 {
		g.Lanes = b[7]
	}
	if g.SrcQPN > maxQPN || g.DstQPN > maxQPN {
		return Greeting{}, malformed("a QP number of more than 24 bits")
	}
	for i, field := range g.extras() {
		if copy(field[:], b[min(GreetingSize+16*i, len(b)):]) < len(field) {
			return Greeting{}, malformed("a greeting that lacks what its features add")
		}
	}
	return g, nil
}

// A QP number is a slot and an index. The slot is the owner's TCP port, counted
// from the start of the port range.
const (
	// IndexBits is how many low bits of a QP number are its index.
	IndexBits = 14
	// DefaultBasePort is the port of slot 0, unless TCPVERBS_PORTS moves it.
	DefaultBasePort = 24000
)

// Slot returns the slot of a QP number.
func Slot(qpn uint32) int { return int(qpn >> IndexBits) }
