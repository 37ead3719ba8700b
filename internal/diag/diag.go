// Package diag writes tcpverbs' messages: one line each, on standard error,
// inside a process that belongs to somebody else, or as records for its slog.Logger.
package diag

import (
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"
)

// Level says how much a Logger prints. Each level includes those before it.
type Level int8

// The levels, quietest first.
const (
	Error Level = iota // a failure that ends a queue pair
	Warn               // a call refused for a mistake
	Info               // normal events, and refusals that probing a limit causes
	Debug              // everything, with no rate limit
)

// String returns the level's name, as TCPVERBS_LOG spells it.
func (l Level) String() string {
	if l < Error || l > Debug {
		return "level " + strconv.Itoa(int(l))
	}
	return [...]string{"error", "warn", "info", "debug"}[l]
}

const (
	// Errors and warnings each get burst lines at once, then one per refill.
	burst  = 20
	refill = time.Second

	// maxText keeps a line under PIPE_BUF, so that the lines of processes
	// that share a pipe never interleave.
	maxText = 3900
)

// A Logger prints messages up to its level. It is safe for concurrent use.
// A nil Logger prints nothing.
type Logger struct {
	level Level
	now   func() time.Time
	sink  *slog.Logger // or nil; in place of level and out
	// Copy, if set before the first message, also gets each line that is printed.
	Copy func(format string, args ...any)

	mu      sync.Mutex
	out     io.Writer
	buckets [Warn + 1]bucket // one each, so that warnings cannot crowd out an error
}

// New returns a Logger that writes to descriptor 2.
func New(level Level) *Logger { return NewTo(stderr{}, level) }

// NewTo returns a Logger that hands each line to w in one Write.
func NewTo(w io.Writer, level Level) *Logger {
	return &Logger{level: level, now: time.Now, out: w}
}

// Enabled reports whether messages of that level are printed. Hot paths ask
// first, since passing arguments allocates.
func (l *Logger) Enabled(level Level) bool {
	if l != nil && l.sink != nil {
		return l.wanted(level)
	}
	return l != nil && level <= l.level
}

// Errorf prints a rate-limited line at level Error.
func (l *Logger) Errorf(format string, args ...any) { l.logf(Error, format, args...) }

// Warnf prints a rate-limited line at level Warn.
func (l *Logger) Warnf(format string, args ...any) { l.logf(Warn, format, args...) }

// Noticef prints a line at level Warn, with no rate limit.
func (l *Logger) Noticef(format string, args ...any) {
	if l.Enabled(Warn) {
		l.print(Warn, "", format, args...)
	}
}

// Infof prints a line at level Info.
func (l *Logger) Infof(format string, args ...any) { l.logf(Info, format, args...) }

// Debugf prints a line at level Debug.
func (l *Logger) Debugf(format string, args ...any) { l.logf(Debug, format, args...) }

func (l *Logger) logf(level Level, format string, args ...any) {
	if !l.Enabled(level) {
		return
	}
	if note, ok := l.admit(level); ok {
		l.print(level, note, format, args...)
	}
}

func (l *Logger) print(level Level, note, format string, args ...any) {
	// Errors of the Go API carry the prefix already.
	text := strings.TrimPrefix(fmt.Sprintf(format, args...), "tcpverbs: ")
	if l.Copy != nil {
		l.Copy("%s", text)
	}
	text = clip(Escape(strings.TrimSuffix(text, "\n"))) + note
	if l.sink != nil {
		l.record(level, text, args)
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	_, _ = io.WriteString(l.out, "tcpverbs: "+text+"\n") // there is nowhere left to report a failure
}

// admit applies the rate limit. The note tells the reader of lines left out.
func (l *Logger) admit(level Level) (note string, ok bool) {
	if level > Warn || l.Enabled(Debug) {
		return "", true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.buckets[level].take(l.now())
}

// bucket is a token bucket, kept as the time at which it is full again.
type bucket struct {
	full    time.Time
	dropped int
}

func (b *bucket) take(now time.Time) (note string, ok bool) {
	if b.full.Before(now) {
		b.full = now
	}
	empty := func() bool { return b.full.Sub(now) > (burst-1)*refill }
	if empty() {
		b.dropped++
		return "", false
	}
	b.full = b.full.Add(refill)
	switch {
	case b.dropped > 0:
		note = fmt.Sprintf(" (%d earlier messages not shown)", b.dropped)
		b.dropped = 0
	case empty():
		note = " (further messages are limited to one a second; the log level debug shows all)"
	}
	return note, true
}

func clip(s string) string {
	if len(s) <= maxText {
		return s
	}
	return strings.ToValidUTF8(s[:maxText], "") + "..."
}

// Escape makes text safe for one line of a terminal or a log: whatever does
// not print, such as a newline, an escape, a change of writing direction or a
// byte that is not UTF-8, becomes its Go escape sequence.
func Escape(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, n := utf8.DecodeRuneInString(s)
		if strconv.IsPrint(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(s[:n])
		} else {
			quoted := strconv.Quote(s[:n])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		s = s[n:]
	}
	return b.String()
}
