package provider

import (
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp/check"
)

// Test is the part of a testing.TB that [WithCheck] uses.
type Test interface {
	Cleanup(func())
	Errorf(format string, args ...any)
	Failed() bool
	Logf(format string, args ...any)
}

// WithCheck does for one device what "tcpverbs check" does for a command. The device is strict and takes
// the liberties that cards take. Misuse fails t, and a test that fails logs the seed.
func WithCheck(t Test) Option { return Option{"check", t} }

// WithSeed fixes the choices that a checked device makes. The default is a new seed each time.
func WithSeed(seed uint64) Option { return Option{"seed", strconv.FormatUint(seed, 10)} }

// WithIgnore names rules, such as "overlap", that a checked device does not report.
func WithIgnore(rules ...string) Option { return Option{"ignore", strings.Join(rules, ",")} }

// newChecker returns that of a device, or nil.
func newChecker(h *host.Host, opts []Option) *check.Checker {
	s := &h.Settings
	if !s.Strict {
		return nil
	}
	config := check.Config{Full: s.Check, Seed: s.SeedOrAny(), Ignore: s.Ignore, Now: progress.Now}
	config.Say = func(r *report.Report) {
		if !s.Check {
			h.Log.Warnf("strict: %s", r.Message)
		} else if journal := report.Enclosing(); journal != nil {
			journal.Add(r)
		} else {
			for _, line := range append(r.Lines(), "  with seed "+strconv.FormatUint(config.Seed, 10)) {
				h.Log.Noticef("%s", line)
			}
		}
	}
	for _, o := range slices.Backward(opts) {
		if t, ok := o.value.(Test); ok {
			config.Say = tell(t, config.Seed, config.Say)
			break
		}
	}
	return check.New(config)
}

// tell returns what gives reports to a test, and once that is over to afterwards.
func tell(t Test, seed uint64, afterwards func(*report.Report)) func(*report.Report) {
	var over atomic.Bool
	t.Cleanup(func() {
		over.Store(true)
		if t.Failed() {
			t.Logf("tcpverbs: check: the seed was %d; TCPVERBS_SEED=%[1]d makes the same choices", seed)
		}
	})
	return func(r *report.Report) {
		lines := r.Lines()
		for i := range lines {
			lines[i] = diag.Escape(lines[i])
		}
		switch text := strings.Join(lines, "\n"); {
		case over.Load():
			afterwards(r)
		case r.Warning:
			t.Logf("tcpverbs: %s", text)
		default:
			t.Errorf("tcpverbs: %s", text)
		}
	}
}
