package like

import (
	"regexp"
	"strings"
	"sync"
	"unicode"
)

// This file finds ibv_devinfo's fields in text. It goes by their names alone, since
// pasting spoils indentation and line ends, and puts prompts and quoting around them.

const nameKey = "hca_id"

// otherKeys are those that are no Limit: the ones that are read, and then those that may come right after one that is.
const otherKeys = `hca_id transport node_guid atomic_cap general_odp_caps max_ops port state link_layer
	fw_ver sys_image_guid page_size_cap max_ee_rd_atom max_ee_init_rd_atom max_raw_ipv6_qp max_fmr max_pkeys rc_odp_caps
	sm_lid port_cap_flags subnet_timeout phys_state`

// A field is a key, and what follows its colon.
type field struct {
	key   string
	index string // of a GID
	value string // to the end of its line
	body  string // to the next field
	line  int
	leads bool // no word is before it on its line, so it is no part of a sentence or a command
	ends  bool // the text stops at the end of its value
}

var (
	gidKey        = pattern(`GID *\[\s*(\d+) *\]$`)
	terminalCodes = pattern(`\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|\(B)`)
)

// pattern puts off compiling, which most processes never need.
func pattern(expr string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expr) })
}

// tidy leaves only plain spaces and line ends between words. It drops what does not show, such as the NULs
// of unmarked UTF-16, and the marks of Markdown and HTML. Bytes that were not Unicode can only have been spaces or prose.
func tidy(text string) string {
	text = strings.NewReplacer("\r\n", "\n", "&nbsp;", " ", "&gt;", ">", "<br>", " ").Replace(strings.ReplaceAll(text, "\x00", ""))
	text = terminalCodes().ReplaceAllString(text, "")
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\n' || r == '\r':
			return '\n'
		case unicode.IsSpace(r) || r == unicode.ReplacementChar:
			return ' '
		case unicode.In(r, unicode.Cc, unicode.Cf) || strings.ContainsRune("\\*`", r):
			return -1
		}
		return r
	}, text)
}

// A mark is a key and its colon, from start to end.
type mark struct {
	key, index string
	start, end int
}

func findKeys(text string) (marks []mark) {
	keys := strings.Fields(otherKeys)
	for _, limit := range Limits {
		keys = append(keys, string(limit))
	}
	end := 0
	for part := range strings.SplitSeq(text, ":") {
		before := strings.TrimRight(part, " ")
		m := mark{start: end + len(before), end: end + len(part) + 1}
		if end = m.end; end > len(text) {
			break
		}
		for _, key := range keys {
			if len(key) > len(m.key) && strings.HasSuffix(before, key) {
				m.key = key
			}
		}
		m.start -= len(m.key)
		if strings.HasSuffix(before, "]") {
			if gid := gidKey().FindStringSubmatch(before); gid != nil {
				m.key, m.index, m.start = "GID", gid[1], m.start-len(gid[0])
			}
		}
		if m.key != "" {
			marks = append(marks, m)
		}
	}
	return marks
}

func scan(text string) (fields []field) {
	text = tidy(text)
	marks := append(findKeys(text), mark{start: len(text)})
	line, done := 1, 0
	for i, m := range marks[:len(marks)-1] {
		end, gap := marks[i+1].start, text[done:m.start]
		line, done = line+strings.Count(gap, "\n"), m.start
		before := gap[strings.LastIndexByte(gap, '\n')+1:]
		f := field{key: m.key, index: m.index, body: text[m.end:end], line: line, leads: !strings.ContainsFunc(before, unicode.IsLetter)}
		if strings.HasSuffix(before, "_") || f.key == "port" && strings.TrimRightFunc(before, unicode.IsLetter) != before {
			continue // it is the end of a longer word
		}
		rest := strings.TrimLeft(f.body, " |")
		if f.leads { // mail wraps long lines
			rest = strings.TrimLeft(rest, " |>\n")
		}
		f.value, _, _ = strings.Cut(rest, "\n")
		f.ends = end == len(text) && f.value == rest
		fields = append(fields, f)
	}
	return fields
}

// word returns the first of the value, less any punctuation after it.
func (f *field) word() string {
	word, _, _ := strings.Cut(f.value, " ")
	return strings.TrimRight(word, `,;."'|`)
}
