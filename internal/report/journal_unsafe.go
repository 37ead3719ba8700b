package report

import (
	"encoding/json"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/segment"
)

// Variable is no setting. It names the journal of the innermost "tcpverbs check" that a process is under.
const Variable = "_TCPVERBS_CHECK"

const journalWords = 4 << 20

// Journal is shared memory to which any number of processes add reports. Adding waits for nobody, and what has
// been added outlives a crash. A record is its length, a word that says that it is whole, and JSON.
type Journal struct {
	taken atomic.Uint64 // words
	lost  atomic.Uint64 // errors that found no room
	words [journalWords]atomic.Uint32
}

const journalSize, wordSize, headerWords = int(unsafe.Sizeof(Journal{})), 4, 2

func overlay(memory []byte) *Journal { return (*Journal)(unsafe.Pointer(unsafe.SliceData(memory))) }

// NewJournal returns an empty one, and the value of Variable under which processes find it.
func NewJournal() (*Journal, string, error) {
	memory, name, err := segment.New(journalSize)
	return overlay(memory), name, err
}

// Enclosing returns the journal that Variable names, or nil if this process cannot reach one.
var Enclosing = sync.OnceValue(func() *Journal { return overlay(segment.Attach(os.Getenv(Variable), journalSize)) })

func wordsOf(length uint32) uint64 { return headerWords + (uint64(length)+wordSize-1)/wordSize }

func (j *Journal) body(at uint64, length uint32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&j.words[at+headerWords])), length)
}

// Add adds a report. Warnings leave half of the room to errors.
func (j *Journal) Add(r *Report) {
	if r.Warning && j.taken.Load() > journalWords/2 {
		return
	}
	text, _ := json.Marshal(r) // it has only strings and numbers
	length := uint32(len(text))
	end := j.taken.Add(wordsOf(length))
	if end >= journalWords {
		j.lost.Add(1)
		return
	}
	at := end - wordsOf(length)
	j.words[at].Store(length)
	copy(j.body(at, length), text)
	j.words[at+1].Store(1)
}

// Read returns the reports from a position on, which at first is 0, and the position after them. It stops at one
// that is still being written, unless this is the last call.
func (j *Journal) Read(at uint64, last bool) (reports []Report, next uint64) {
	for at+headerWords < min(j.taken.Load(), journalWords) {
		whole, length := j.words[at+1].Load() != 0, j.words[at].Load()
		if length == 0 || !whole && !last || at+wordsOf(length) >= journalWords {
			break
		}
		var r Report
		if whole && json.Unmarshal(j.body(at, length), &r) == nil {
			reports = append(reports, r)
		}
		at += wordsOf(length)
	}
	return reports, at
}

// Lost returns how many errors have found no room.
func (j *Journal) Lost() uint64 { return j.lost.Load() }
