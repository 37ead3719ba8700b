// Package view reads the trace files of a job, and shows them as text, as JSON or for Perfetto.
package view

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/trace"
)

// Entry is a record, or else a note.
type Entry struct {
	trace.Record
	Note    string
	Process int // an index into Job.Processes
}

// Process is one that has left a trace.
type Process struct {
	Host, Command string
	PID           uint64
}

func (p Process) String() string { return fmt.Sprintf("%s/%s[%d]", p.Host, p.Command, p.PID) }

// Job is the merged traces of some processes.
type Job struct {
	Processes []Process
	Entries   []Entry // in the order of time
}

// Read merges files. A name that is no file stands for those that were traced under it.
func Read(names []string) (*Job, error) {
	job, seen := new(Job), map[string]bool{}
	for _, name := range names {
		for _, path := range filesOf(name) {
			if path = filepath.Clean(path); seen[path] {
				continue
			}
			seen[path] = true
			if err := job.add(path); err != nil {
				return nil, err
			}
		}
	}
	slices.SortStableFunc(job.Entries, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.Time, b.Time), cmp.Compare(a.Kind, b.Kind)) })
	return job, nil
}

func filesOf(name string) (paths []string) {
	if _, err := os.Stat(name); errors.Is(err, fs.ErrNotExist) {
		dir, base := filepath.Split(name)
		entries, _ := os.ReadDir(cmp.Or(dir, ".")) // opening name gives the reason
		for _, e := range entries {
			if strings.HasPrefix(e.Name(), base+".") && strings.Trim(filepath.Ext(e.Name()), "0123456789") == "." {
				paths = append(paths, dir+e.Name())
			}
		}
	}
	if paths == nil {
		return []string{name}
	}
	return paths
}

func text(padded []byte) string { return diag.Escape(string(bytes.TrimRight(padded, "\x00"))) }

func (j *Job) add(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	r := bufio.NewReader(f)
	var header trace.Header
	if err := binary.Read(r, binary.LittleEndian, &header); err != nil || string(header.Magic[:]) != trace.Magic {
		return fmt.Errorf("%s is not a trace that this release can read", path)
	}
	notes, records := make([]trace.Note, trace.Notes), make([]trace.Record, trace.Records)
	_, err = r.Discard(trace.HeaderSize - binary.Size(header))
	if err = cmp.Or(err, binary.Read(r, binary.LittleEndian, notes), binary.Read(r, binary.LittleEndian, records)); err != nil {
		return fmt.Errorf("%s is cut short: %w", path, err)
	}
	var kept [2][]Entry
	process := len(j.Processes)
	j.Processes = append(j.Processes, Process{text(header.Host[:]), text(header.Command[:]), header.PID})
	for i := range notes {
		if n := &notes[i]; n.Serial != 0 {
			kept[0] = append(kept[0], Entry{Record: trace.Record{Stamp: n.Stamp}, Note: text(n.Text[:]), Process: process})
		}
	}
	for _, record := range records {
		if record.Serial != 0 {
			kept[1] = append(kept[1], Entry{Record: record, Process: process})
		}
	}
	for i, ring := range kept {
		slices.SortFunc(ring, func(a, b Entry) int { return cmp.Compare(a.Serial, b.Serial) })
		for len(ring) > 0 && ring[len(ring)-1].Serial-ring[0].Serial >= trace.Records { // a later lap has passed over it
			ring = ring[1:]
		}
		if len(ring) > 0 && ring[0].Serial > 1 {
			lost := fmt.Sprintf("(%d earlier %s were overwritten)", ring[0].Serial-1, [...]string{"calls and events", "steps of requests"}[i])
			j.Entries = append(j.Entries, Entry{Record: trace.Record{Stamp: ring[0].Stamp}, Note: lost, Process: process})
		}
		j.Entries = append(j.Entries, ring...)
	}
	return nil
}
