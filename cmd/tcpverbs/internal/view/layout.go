package view

import (
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// width is that of an entry, in nanoseconds: those that share a reading of the clock stand side by side.
const width = 20

type message struct {
	from, to uint32
	msn      uint16
}

// causes returns, for each entry that is an arrival, the indexes of the posts that led to it.
func (j *Job) causes() [][]int {
	posts, arrivals := map[message][]int{}, map[message][]int{}
	for i, e := range j.Entries {
		if op := verbs.Opcode(e.Op); e.Kind == trace.PostSend && op != verbs.OpBindMW && op != verbs.OpLocalInv {
			key := message{e.QPN, e.Peer, e.MSN}
			posts[key] = append(posts[key], i)
		}
	}
	for i, e := range j.Entries {
		for n := uint32(0); e.Kind == trace.Arrived && n < min(e.Count, 1<<16); n++ {
			if key := (message{e.Peer, e.QPN, e.MSN + uint16(n)}); posts[key] != nil {
				arrivals[key] = append(arrivals[key], i)
			}
		}
	}
	causes := make([][]int, len(j.Entries))
	for key, all := range arrivals {
		for n, i := range all {
			// MSNs wrap, and start again after a reset. If none of a number is missing, no clock is needed.
			if len(posts[key]) != len(all) {
				n = j.nearest(posts[key], i)
			}
			causes[i] = append(causes[i], posts[key][n])
		}
	}
	for _, posts := range causes {
		slices.Sort(posts)
	}
	return causes
}

// nearest returns the place in indexes of the entry that is nearest in time to entry i.
func (j *Job) nearest(indexes []int, i int) int {
	next, _ := slices.BinarySearch(indexes, i)
	at := j.Entries[i].Time
	if next == len(indexes) || next > 0 && at-j.Entries[indexes[next-1]].Time <= j.Entries[indexes[next]].Time-at {
		next--
	}
	return next
}

// track is a process's QP, or with -1 its notes.
type track struct {
	process int
	qpn     int64
}

func (e *Entry) track() track {
	if e.Kind == 0 {
		return track{e.Process, -1}
	}
	return track{e.Process, int64(e.QPN)}
}

// layout places entries on a timeline. Perfetto drops an arrow that points back, so a process's
// clock is put forward as far as it takes for nothing to arrive before it was posted.
type layout struct {
	*Job
	causes [][]int
	shifts []int64 // of each process's clock

	waiting       [][]int // each process's entries that have no place yet
	busy          []bool  // the process is waiting for a post of another
	times, places []int64 // by the shifted clock, and on the track
	free          map[track]int64
}

// place returns the start of each entry, from 0.
func (j *Job) place(causes [][]int) []int64 {
	l := layout{Job: j, causes: causes, shifts: make([]int64, len(j.Processes))}
	l.pass() // finds the shifts, which the second has from the start
	l.pass()
	if len(l.places) > 0 {
		start := slices.Min(l.places)
		for i := range l.places {
			l.places[i] -= start
		}
	}
	return l.places
}

func (l *layout) pass() {
	l.waiting, l.busy, l.free = make([][]int, len(l.Processes)), make([]bool, len(l.Processes)), map[track]int64{}
	l.times, l.places = make([]int64, len(l.Entries)), make([]int64, len(l.Entries))
	for i, e := range l.Entries {
		l.waiting[e.Process] = append(l.waiting[e.Process], i)
	}
	for i := range l.Entries {
		l.reach(i)
	}
}

// reach places the entries of one process up to last. It fails if that waits for itself, which takes a wrong pairing.
func (l *layout) reach(last int) bool {
	p := l.Entries[last].Process
	for len(l.waiting[p]) > 0 && l.waiting[p][0] <= last {
		if l.busy[p] {
			return false
		}
		i := l.waiting[p][0]
		e := &l.Entries[i]
		earliest := l.free[e.track()]
		l.busy[p] = true
		for _, post := range l.causes[i] {
			if l.reach(post) {
				l.shifts[p], earliest = max(l.shifts[p], l.times[post]-e.Time), max(earliest, l.places[post]+width)
			}
		}
		l.busy[p], l.waiting[p] = false, l.waiting[p][1:]
		l.times[i] = e.Time + l.shifts[p]
		l.places[i] = max(l.times[i], earliest)
		l.free[e.track()] = l.places[i] + width
	}
	return true
}
