package view

import (
	"bufio"
	"encoding/json"
	"io"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/trace"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// event is one of the Trace Event Format.
type event struct {
	Name     string            `json:"name"`
	Category string            `json:"cat,omitempty"`
	Phase    string            `json:"ph"`
	Micros   float64           `json:"ts"`
	Duration float64           `json:"dur,omitempty"`
	Process  int               `json:"pid"`
	Thread   int64             `json:"tid"`
	ID       int               `json:"id,omitempty"`
	Binding  string            `json:"bp,omitempty"`
	Args     map[string]string `json:"args,omitempty"`
}

type message struct {
	from, to uint32
	msn      uint16
}

// arrows returns pairs of indexes: a post, and the arrival that it led to. MSNs wrap, so the nearest in time is taken.
func (j *Job) arrows() (pairs [][2]int) {
	posts := map[message][]int{}
	for i, e := range j.Entries {
		if op := verbs.Opcode(e.Op); e.Kind == trace.PostSend && op != verbs.OpBindMW && op != verbs.OpLocalInv {
			key := message{e.QPN, e.Peer, e.MSN}
			posts[key] = append(posts[key], i)
		}
	}
	distance := func(a, b int) int64 {
		return max(j.Entries[a].Time-j.Entries[b].Time, j.Entries[b].Time-j.Entries[a].Time)
	}
	for i, e := range j.Entries {
		for n := uint32(0); e.Kind == trace.Arrived && n < min(e.Count, 1<<16); n++ {
			if all := posts[message{e.Peer, e.QPN, e.MSN + uint16(n)}]; all != nil {
				next, _ := slices.BinarySearch(all, i)
				if next == len(all) || next > 0 && distance(all[next-1], i) <= distance(all[next], i) {
					next--
				}
				pairs = append(pairs, [2]int{all[next], i})
			}
		}
	}
	return pairs
}

// Perfetto writes a timeline, with a track for each QP and an arrow from each post to its arrival.
func (j *Job) Perfetto(w io.Writer) error {
	const width = 20 // nanoseconds: entries that share a reading of the clock stand side by side
	out, separator := bufio.NewWriter(w), `{"displayTimeUnit":"ns","traceEvents":[`
	emit := func(e event) {
		line, _ := json.Marshal(e) // it has only strings and finite numbers
		_, _ = out.WriteString(separator + "\n" + string(line))
		separator = ","
	}
	emit(event{Name: "process_name", Phase: "M", Args: map[string]string{"name": "tcpverbs"}})
	for i, name := range j.Processes {
		emit(event{Name: "process_name", Phase: "M", Process: i + 1, Args: map[string]string{"name": name}})
	}
	type track struct {
		thread, free int64
	}
	tracks, places := map[[2]int]*track{}, make([]event, len(j.Entries))
	for i := range j.Entries {
		e := &j.Entries[i]
		key, trackName := [2]int{e.Process, -1}, "calls and events"
		name, _, _ := strings.Cut(e.Note, "(")
		if e.Kind != 0 {
			key[1], trackName, name = int(e.QPN), e.queue(), e.title()
		}
		t := tracks[key]
		if t == nil {
			t = &track{thread: int64(len(j.Processes) + len(tracks) + 1)}
			tracks[key] = t
			emit(event{Name: "thread_name", Phase: "M", Process: e.Process + 1, Thread: t.thread, Args: map[string]string{"name": trackName}})
		}
		at := max(e.Time-j.Entries[0].Time, t.free)
		t.free, places[i] = at+width, event{Micros: float64(at) / 1e3, Process: e.Process + 1, Thread: t.thread}
		slice := places[i]
		slice.Name, slice.Phase, slice.Duration, slice.Args = name, "X", (width-2)/1e3, map[string]string{"text": e.String()}
		emit(slice)
	}
	for id, pair := range j.arrows() {
		for end, phase := range []string{"s", "f"} {
			flow := places[pair[end]]
			flow.Name, flow.Category, flow.Phase, flow.ID, flow.Binding = "message", "wire", phase, id+1, "e"
			emit(flow)
		}
	}
	_, _ = out.WriteString("\n]}\n")
	return out.Flush()
}
