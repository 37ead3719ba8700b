// Package inject reads rules for faults on demand, and decides when each strikes. Its callers do the harm.
package inject

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/tcpverbs/tcpverbs/internal/secure"
)

// MaxRules bounds the rules of one device.
const MaxRules = 64

// Rule is a fault, and when it strikes.
type Rule struct {
	*Fault
	Text    string
	Delay   time.Duration
	At, For time.Duration // from when the rule was given; For is 0 for no end

	after, nth, every, times uint64
	counted                  bool // it strikes by counting occasions, or by chance
	chance                   float64
	qpn, ordinal             uint32
	opcodes                  uint32
	device                   string
	peer                     netip.Addr
}

// Timed reports whether the rule is an event that needs no request to set it off.
func (r *Rule) Timed() bool { return r.isEvent() && !r.counted && r.opcodes == 0 }

// Plan is a list of rules, with the seed of their chances.
type Plan struct {
	Rules  []Rule
	Seed   uint64
	Clears bool // it is the word "none", which withdraws earlier rules
}

var spelling = strings.NewReplacer("-", "_", "ibv_wc_", "", "ibv_event_", "", "ibv_", "")

func findFault(name string) *Fault {
	name = spelling.Replace(name)
	for _, name := range []string{name, strings.TrimSuffix(name, "_err")} {
		if i := slices.IndexFunc(faults, func(f Fault) bool { return f.Name == name }); i >= 0 {
			return &faults[i]
		}
	}
	return nil
}

// A word is part of the text, and the place of its first character, from 1.
type word struct {
	text string
	at   int
}

// split cuts text at spaces and punctuation, except for the spaces around "=" and before "%", and the colons of an IPv6 peer.
func split(text string) (words []word) {
	open := false
	for i, r := range []rune(text) {
		last := len(words) - 1
		switch {
		case unicode.IsSpace(r):
			open = open && strings.HasSuffix(words[last].text, "=")
		case strings.ContainsRune(`,;:"'`, r) && (r != ':' || !open || !inIPv6(words[last].text)):
			open = false
		case open, last >= 0 && (r == '=' || r == '%'):
			words[last].text, open = words[last].text+string(r), true
		default:
			words, open = append(words, word{string(r), i + 1}), true
		}
	}
	return words
}

func inIPv6(word string) bool {
	return strings.HasPrefix(strings.ToLower(word), "peer=") && !strings.ContainsAny(word, ".]")
}

// Parse reads rules such as "drop:1% retry_exc:after=100,op=read seed=7". An error gives the place of the fault.
func Parse(text string) (Plan, error) {
	const longest = 4096
	var plan Plan
	if len(text) > longest {
		return plan, fmt.Errorf("the rules are longer than %d bytes", longest)
	}
	if plan.Clears = strings.EqualFold(strings.TrimSpace(text), "none"); plan.Clears {
		return plan, nil
	}
	var starts []word
	for _, w := range split(text) {
		var err error
		lower := strings.ToLower(w.text)
		if seed, ok := strings.CutPrefix(lower, "seed="); ok {
			plan.Seed, err = count(seed, 0)
		} else if f := findFault(lower); f != nil {
			plan.Rules, starts = append(plan.Rules, Rule{Fault: f, Text: f.Name}), append(starts, w)
		} else if len(plan.Rules) > 0 && strings.ContainsAny(w.text, "=0123456789") {
			err = plan.Rules[len(plan.Rules)-1].add(lower)
		} else {
			err = errors.New("no such fault; the faults are " + strings.Join(Names(), ", "))
		}
		if err != nil {
			return plan, w.refuse(err)
		}
	}
	for i := range plan.Rules {
		if err := plan.Rules[i].check(); err != nil {
			return plan, starts[i].refuse(err)
		}
	}
	if len(plan.Rules) > MaxRules {
		return plan, fmt.Errorf("there are more than %d rules", MaxRules)
	}
	return plan, nil
}

func (w word) refuse(why error) error {
	return fmt.Errorf("at character %d, %.30q: %w", w.at, secure.Redact(w.text), why)
}

// Names returns those of the faults.
func Names() (names []string) {
	for _, f := range faults {
		names = append(names, f.Name)
	}
	return names
}

// String returns the plan in a form that Parse reads back.
func (p Plan) String() string {
	var words []string
	for _, r := range p.Rules {
		words = append(words, r.Text)
	}
	if p.Seed != 0 {
		words = append(words, fmt.Sprint("seed=", p.Seed))
	}
	return strings.Join(words, ",")
}

func count(text string, least uint64) (uint64, error) {
	base := 10
	if hex, ok := strings.CutPrefix(text, "0x"); ok {
		text, base = hex, 16
	}
	n, err := strconv.ParseUint(text, base, 64)
	if err != nil || n < least {
		return 0, fmt.Errorf("want a whole number from %d", least)
	}
	return n, nil
}

func duration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 || d > 24*time.Hour {
		return 0, errors.New("want a time of up to 24h with its unit, such as 2ms or 5s")
	}
	return d, nil
}

// add gives the rule an argument.
func (r *Rule) add(arg string) (err error) {
	if r.Text == r.Name {
		r.Text += ":" + arg
	} else {
		r.Text += "," + arg
	}
	name, value, named := strings.Cut(arg, "=")
	counter := map[string]*uint64{"nth": &r.nth, "every": &r.every}[name]
	switch percent, isChance := strings.CutSuffix(arg, "%"); {
	case isChance && !named:
		if r.chance, err = strconv.ParseFloat(percent, 64); err != nil || !(r.chance > 0 && r.chance <= 100) {
			err = errors.New("want a chance above 0% and up to 100%")
		}
		r.counted = true
	case !named && r.Effect == Delay:
		r.Delay, err = duration(arg)
	case counter != nil:
		*counter, err = count(value, 1)
		r.counted = true
	case name == "after":
		r.after, err = count(value, 0)
		r.counted = true
	case name == "times":
		r.times, err = count(value, 1)
	case name == "at":
		r.At, err = duration(value)
	case name == "for":
		r.For, err = duration(value)
	case name == "op":
		r.opcodes |= opcodes[value]
		if opcodes[value] == 0 {
			err = errors.New("want one of " + strings.Join(slices.Sorted(maps.Keys(opcodes)), ", "))
		}
	case name == "qp":
		err = r.setQP(value)
	case name == "dev" && value != "":
		r.device = value
	case name == "peer":
		if r.peer, err = netip.ParseAddr(strings.Trim(value, "[]")); err != nil {
			err = errors.New("want an IP address; put a comma after one of IPv6")
		}
		r.peer = r.peer.Unmap().WithZone("")
	default:
		err = errors.New("want nth=N, every=N, after=N, times=N, a chance such as 1%, at=TIME, for=TIME, qp=QPN, qp=#N, dev=NAME, peer=ADDRESS, op=OPCODE or seed=N")
	}
	return err
}

func (r *Rule) setQP(text string) error {
	text, isOrdinal := strings.CutPrefix(text, "#")
	n, err := count(text, 1)
	switch {
	case err != nil || n >= 1<<24:
		return errors.New("want a QP's number, or #N for the Nth that the device makes")
	case isOrdinal:
		r.ordinal = uint32(n)
	default:
		r.qpn = uint32(n)
	}
	return nil
}

func (r *Rule) check() error {
	switch {
	case r.Effect == Delay && r.Delay == 0:
		return errors.New("want how long, as in delay:2ms")
	case r.Occasion == Call && r.qpn|r.ordinal|r.opcodes != 0:
		return errors.New("it strikes a call, so it takes no qp= or op=")
	case r.Occasion == Call && r.peer.IsValid() && !strings.HasPrefix(r.Name, "cm_"):
		return errors.New("that verb has no peer")
	case r.nth != 0 && r.every != 0:
		return errors.New("want nth= or every=, and not both")
	}
	return nil
}
