// Package report has what "tcpverbs check" finds: the rules, a report of one, and its way to the command.
package report

import (
	"fmt"
	"strings"
)

// A Rule names a kind of misuse.
type Rule string

// The rules, which docs/testing.md explains.
const (
	SendBuffer    Rule = "send-buffer"
	ReceiveBuffer Rule = "receive-buffer"
	ReadBuffer    Rule = "read-buffer"
	Overlap       Rule = "overlap"
	Fence         Rule = "fence"
	Deregistered  Rule = "deregistered"
	Unmapped      Rule = "unmapped"
	DestroyOrder  Rule = "destroy-order"
	Unfinished    Rule = "unfinished"
	UnseenError   Rule = "unseen-error"
	NoReceive     Rule = "no-receive"
	CQOverrun     Rule = "cq-overrun"
	Unsignalled   Rule = "unsignalled"
	MissedEvent   Rule = "missed-event"
	Strict        Rule = "strict"
	Leak          Rule = "leak"
)

// Rules lists them.
var Rules = []Rule{
	SendBuffer, ReceiveBuffer, ReadBuffer, Overlap, Fence, Deregistered, Unmapped, DestroyOrder,
	Unfinished, UnseenError, NoReceive, CQOverrun, Unsignalled, MissedEvent, Strict, Leak,
}

// Report is one finding. Its JSON is that of "tcpverbs check --json".
type Report struct {
	Rule    Rule    `json:"rule"`
	Warning bool    `json:"warning"` // it fails nothing
	Message string  `json:"message"`
	Places  []Place `json:"places"`
	Command string  `json:"command"`
	PID     int     `json:"pid"`
}

// Place is where the program did something that the message tells of.
type Place struct {
	What   string  `json:"what"`
	Frames []Frame `json:"frames"` // the innermost first
}

// Frame is a call. A C program's has only a module and an offset, until the command looks them up.
type Frame struct {
	Function       string `json:"function,omitempty"`
	FunctionOffset uint64 `json:"function_offset,omitempty"`
	File           string `json:"file,omitempty"`
	Line           int    `json:"line,omitempty"`
	Module         string `json:"module,omitempty"`
	Offset         uint64 `json:"offset,omitempty"` // of the return address, in that file
}

func (f Frame) String() string {
	switch {
	case f.File != "":
		return strings.TrimSpace(fmt.Sprintf("%s:%d %s", f.File, f.Line, f.Function))
	case f.Function != "":
		return fmt.Sprintf("%s+%#x (%s)", f.Function, f.FunctionOffset, f.Module)
	}
	return fmt.Sprintf("%s+%#x", f.Module, f.Offset)
}

// Lines returns the report as text, which may need escaping.
func (r *Report) Lines() []string {
	level := "error"
	if r.Warning {
		level = "warning"
	}
	lines := []string{fmt.Sprintf("check: %s [%s] in %s[%d]: %s", level, r.Rule, r.Command, r.PID, r.Message)}
	for _, p := range r.Places {
		for i, f := range p.Frames {
			if i == 0 {
				lines = append(lines, fmt.Sprintf("  %s at %v", p.What, f))
			} else {
				lines = append(lines, fmt.Sprintf("    from %v", f))
			}
		}
	}
	return lines
}

// A StrictError is a failure that only strict mode brings about.
type StrictError struct{ error }

// Strictly makes one.
func Strictly(err error) error { return StrictError{err} }

func (e StrictError) Error() string { return "strict: " + e.error.Error() }

func (e StrictError) Unwrap() error { return e.error }
