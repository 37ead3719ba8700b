// Package trace records what a process does with its devices, in a file of fixed size that is
// mapped, and so outlives a crash. docs/testing.md has the format, and "tcpverbs trace" reads it.
package trace

// The layout of a file: a header, a ring of notes and a ring of records.
const (
	Magic      = "tcpverbs trace\n\x01"
	HeaderSize = 4096
	Notes      = 1 << 12
	Records    = 1 << 15
	NoteSize   = 512
	RecordSize = 64
	FileSize   = HeaderSize + Notes*NoteSize + Records*RecordSize
)

// Header starts a file. Its names are padded with zeros.
type Header struct {
	Magic         [len(Magic)]byte
	PID           uint64
	Host, Command [64]byte
}

// Stamp starts every entry.
type Stamp struct {
	Serial uint64 // in its ring, from 1; it is 0 while the entry is being written
	Time   int64  // in nanoseconds since 1970
}

// Note is a line of text: a verb, a change of state, an event or a message.
type Note struct {
	Stamp
	Text [NoteSize - 16]byte
}

// Kind is a step in the life of a request.
type Kind uint8

// The steps.
const (
	PostSend   Kind = iota + 1
	PostRecv        // QPN is 0 for an SRQ's
	Sent            // Count requests from MSN on have been handed to the link
	Arrived         // and have been carried out at the peer
	Completion      // Op is a verbs.WCOpcode
)

// Record is one step. Only the fields that suit its Kind are set.
type Record struct {
	Stamp
	ID, Addr                 uint64
	QPN, Peer, Length, Count uint32
	MSN, Key                 uint16 // the low half of the key
	Kind                     Kind
	Op, Flags, Status        uint8
	Local                    uint64 // the address of a post's first element, or 0
}
