package diag

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// A Subject is an argument of a message that gives its record some attributes.
type Subject interface{ LogAttrs() []slog.Attr }

// NewSlog returns a Logger that gives its messages to a program's own, whose handler chooses the level.
func NewSlog(to *slog.Logger) *Logger { return &Logger{now: time.Now, sink: to} }

var slogLevels = [...]slog.Level{Error: slog.LevelError, Warn: slog.LevelWarn, Info: slog.LevelInfo, Debug: slog.LevelDebug}

func (l *Logger) wanted(level Level) bool {
	return l.sink.Enabled(context.Background(), slogLevels[level])
}

func (l *Logger) record(level Level, text string, args []any) {
	var attrs []slog.Attr
	for _, arg := range args {
		switch arg := arg.(type) {
		case Subject:
			attrs = append(attrs, arg.LogAttrs()...)
		case error:
			attrs = append(attrs, slog.Any("err", arg))
			if status, ok := errors.AsType[verbs.Status](arg); ok {
				attrs = append(attrs, slog.String("status", status.String()))
			}
		}
	}
	l.sink.LogAttrs(context.Background(), slogLevels[level], text, attrs...)
}
