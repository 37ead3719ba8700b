// Package doctor checks a machine, and the way to another, and says how to
// mend what it finds.
package doctor

import (
	"fmt"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/secure"
)

// Status is the verdict of one check.
type Status string

// The verdicts.
const (
	OK   Status = "ok"
	Warn Status = "warn" // it works less well than it could, or could not be checked
	Fail Status = "FAIL"
)

// A Finding is the result of one check.
type Finding struct {
	Status  Status
	Subject string
	Text    string
	Cure    []string // lines; every Warn and Fail has some
}

func ok(subject, format string, args ...any) Finding {
	return Finding{Status: OK, Subject: subject, Text: fmt.Sprintf(format, args...)}
}

func warn(subject, text string, cure ...string) Finding { return Finding{Warn, subject, text, cure} }
func fail(subject, text string, cure ...string) Finding { return Finding{Fail, subject, text, cure} }

// String returns the finding's lines, with control characters escaped and keys hidden.
func (f Finding) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%-4s  %-11s  %s\n", f.Status, f.Subject, diag.Escape(secure.Redact(f.Text)))
	for _, line := range f.Cure {
		fmt.Fprintf(&b, "%19s%s\n", "", diag.Escape(secure.Redact(line)))
	}
	return b.String()
}

// some joins the first few of a list, and counts the rest.
func some(items []string) string {
	const shown = 6
	if len(items) <= shown {
		return strings.Join(items, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(items[:shown], ", "), len(items)-shown)
}

// spans writes ascending ports as ranges: "24000-24002, 24005".
func spans(ports []uint16) string {
	var items []string
	for i := 0; i < len(ports); {
		last := i
		for last+1 < len(ports) && ports[last+1] == ports[last]+1 {
			last++
		}
		item := fmt.Sprint(ports[i])
		if last > i {
			item += fmt.Sprintf("-%d", ports[last])
		}
		items, i = append(items, item), last+1
	}
	return some(items)
}
