// Package findings gathers the reports of the processes under "tcpverbs check", and finds their places in the source.
package findings

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/report"
)

// A Finding is the first of the reports that have one rule and the same places.
type Finding struct {
	report.Report
	Count int `json:"count"`
}

// List holds findings in the order in which they came. The zero value is empty.
type List struct {
	All     []*Finding
	known   map[string]*Finding
	modules map[string]*module // of the process that reported last: a test may build its program anew
	pid     int
}

var number = regexp.MustCompile(`\b(0x[0-9a-f]+|\d+)\b`)

// Add takes a report, and returns its finding if that is new.
func (l *List) Add(r report.Report) *Finding {
	if l.known == nil {
		l.known = map[string]*Finding{}
	}
	if l.modules == nil || l.pid != r.PID {
		l.modules, l.pid = map[string]*module{}, r.PID
	}
	key := fmt.Sprint(r.Rule, r.Warning)
	for i := range r.Places {
		p := &r.Places[i]
		p.Frames = programs(l.explain(p.Frames))
		key += fmt.Sprintln(p.Frames[:min(len(p.Frames), 2)]) // the first is often in a helper that makes every post
	}
	r.Places = slices.DeleteFunc(r.Places, func(p report.Place) bool { return len(p.Frames) == 0 })
	if len(r.Places) == 0 {
		key += r.Command + number.ReplaceAllString(r.Message, "")
	}
	if f := l.known[key]; f != nil {
		f.Count++
		return nil
	}
	f := &Finding{r, 1}
	l.All, l.known[key] = append(l.All, f), f
	return f
}

func (l *List) explain(frames []report.Frame) (explained []report.Frame) {
	for _, f := range frames {
		if l.modules[f.Module] == nil {
			l.modules[f.Module] = new(readModule(f.Module))
		}
		explained = append(explained, l.modules[f.Module].explain(f)...)
	}
	return explained
}

var (
	header = regexp.MustCompile(`(^|/)(infiniband/verbs|rdma/rdma_verbs)\.h$`)
	// inline matches the functions of those headers, in a program with no debug information.
	inline = regexp.MustCompile(`^(_ZL\d+)?(ibv_(post_|wr_|req_notify|create_|bind_|dealloc_|destroy_|alloc_|free_|close_xrcd)|__ibv_|rdma_(post|get)_)`)
)

// programs leaves out the verbs' own frames, and those of libc that start a thread.
func programs(frames []report.Frame) []report.Frame {
	in := func(f report.Frame, libraries ...string) bool {
		return slices.ContainsFunc(libraries, func(name string) bool { return strings.HasPrefix(filepath.Base(f.Module), name) })
	}
	for len(frames) > 0 && (in(frames[0], "libibverbs.so", "libasan") || len(frames) > 1 &&
		(in(frames[0], "librdmacm") || header.MatchString(frames[0].File) || frames[0].File == "" && inline.MatchString(frames[0].Function))) {
		frames = frames[1:]
	}
	if i := slices.IndexFunc(frames, func(f report.Frame) bool { return in(f, "libc.so", "libc-", "libpthread") }); i > 0 {
		return frames[:i]
	}
	return frames
}

// Errors counts the findings that are no warnings.
func (l *List) Errors() (n int) {
	for _, f := range l.All {
		if !f.Warning {
			n++
		}
	}
	return n
}
