package view

import (
	"bufio"
	"encoding/json"
	"io"
	"strings"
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

// Perfetto writes a timeline, with a track for each QP and an arrow from each post to its arrival.
func (j *Job) Perfetto(w io.Writer) error {
	out, separator := bufio.NewWriter(w), `{"displayTimeUnit":"ns","traceEvents":[`
	emit := func(e event) {
		line, _ := json.Marshal(e) // it has only strings and finite numbers
		_, _ = out.WriteString(separator + "\n" + string(line))
		separator = ","
	}
	emit(event{Name: "process_name", Phase: "M", Args: map[string]string{"name": "tcpverbs"}})
	for i, p := range j.Processes {
		emit(event{Name: "process_name", Phase: "M", Process: i + 1, Args: map[string]string{"name": p.String()}})
	}
	causes, threads := j.causes(), map[track]int64{}
	places := j.place(causes)
	at := func(i int) event {
		e := &j.Entries[i]
		return event{Micros: float64(places[i]) / 1e3, Process: e.Process + 1, Thread: threads[e.track()]}
	}
	for i := range j.Entries {
		e, trackName := &j.Entries[i], "calls and events"
		name, _, _ := strings.Cut(e.Note, "(")
		if e.Kind != 0 {
			trackName, name = e.queue(), e.title()
		}
		if key := e.track(); threads[key] == 0 {
			threads[key] = int64(len(j.Processes) + len(threads) + 1)
			emit(event{Name: "thread_name", Phase: "M", Process: e.Process + 1, Thread: threads[key], Args: map[string]string{"name": trackName}})
		}
		slice := at(i)
		slice.Name, slice.Phase, slice.Duration, slice.Args = name, "X", (width-2)/1e3, map[string]string{"text": e.String()}
		emit(slice)
	}
	id := 0
	for arrival, posts := range causes {
		for _, post := range posts {
			id++
			for end, flow := range []event{at(post), at(arrival)} {
				flow.Name, flow.Category, flow.Phase, flow.ID, flow.Binding = "message", "wire", []string{"s", "f"}[end], id, "e"
				emit(flow)
			}
		}
	}
	_, _ = out.WriteString("\n]}\n")
	return out.Flush()
}
