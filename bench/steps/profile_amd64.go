package main

import (
	"cmp"
	"debug/elf"
	"fmt"
	"maps"
	"os/exec"
	"path"
	"slices"
	"strings"
)

// A place is where an instruction comes from.
type place struct {
	file string
	// functions runs from the one that has a symbol to the innermost that was inlined into it.
	functions []string
	line      string
}

// owner is the Go package, or else the file.
func (p place) owner() string {
	if pkg, _, isGo := strings.Cut(p.functions[0], "."); isGo && strings.HasSuffix(p.line[:strings.LastIndex(p.line, ":")+1], ".go:") {
		return pkg
	}
	return p.file
}

// printProfile prints the mean message by package, function and line, and a middling one in order.
func printProfile(pid int, messages []message) error {
	counts := map[uint64]float64{}
	fmt.Print("\nEach message:")
	for _, m := range messages {
		fmt.Print(" ", len(m.pcs))
		for _, pc := range m.pcs {
			counts[pc] += 1 / float64(len(messages))
		}
	}
	places, err := locate(pid, slices.Collect(maps.Keys(counts)))
	if err != nil {
		return err
	}
	slices.SortFunc(messages, func(a, b message) int { return len(a.pcs) - len(b.pcs) })
	middling := messages[len(messages)/2]
	fmt.Printf("\nThe middling one has %d empty polls, and the system calls %v.\n", middling.emptyPolls, middling.syscalls)

	for _, view := range []struct {
		title string
		path  func(place) []string
	}{
		{"package", func(p place) []string { return []string{p.owner()} }},
		{"function, with what is inlined into it", func(p place) []string { return p.functions }},
		{"line", func(p place) []string { return []string{p.line + " " + p.functions[len(p.functions)-1]} }},
	} {
		fmt.Printf("\n== By %s\n", view.title)
		var root tally
		for pc, count := range counts {
			root.add(view.path(places[pc]), count)
		}
		root.print("")
	}
	fmt.Print("\n== The middling message in order\n")
	for done := 0; done < len(middling.pcs); {
		first, p := done, places[middling.pcs[done]]
		for done < len(middling.pcs) && places[middling.pcs[done]].functions[0] == p.functions[0] {
			done++
		}
		fmt.Printf("%6d %5d  %s  %s\n", first, done-first, p.functions[0], p.line)
	}
	return nil
}

// A tally is a count and its parts.
type tally struct {
	count float64
	parts map[string]*tally
}

func (t *tally) add(path []string, count float64) {
	if t.count += count; len(path) == 0 {
		return
	}
	if t.parts == nil {
		t.parts = map[string]*tally{}
	}
	if t.parts[path[0]] == nil {
		t.parts[path[0]] = new(tally)
	}
	t.parts[path[0]].add(path[1:], count)
}

func (t *tally) print(indent string) {
	largestFirst := func(a, b string) int {
		return cmp.Or(cmp.Compare(t.parts[b].count, t.parts[a].count), cmp.Compare(a, b))
	}
	for _, name := range slices.SortedFunc(maps.Keys(t.parts), largestFirst) {
		fmt.Printf("%s%8.1f  %s\n", indent, t.parts[name].count, name)
		t.parts[name].print(indent + "    ")
	}
}

// locate finds the place of each instruction. Without symbols, it is only a file.
func locate(pid int, pcs []uint64) (map[uint64]place, error) {
	code, err := codeOf(pid)
	if err != nil {
		return nil, err
	}
	places := map[uint64]place{}
	for _, pc := range pcs {
		places[pc] = place{functions: []string{"unknown"}}
	}
	for _, m := range code {
		inside := slices.DeleteFunc(slices.Clone(pcs), func(pc uint64) bool { return !m.has(pc) })
		if len(inside) == 0 {
			continue
		}
		frames, err := addr2line(m, inside)
		if err != nil {
			return nil, fmt.Errorf("reading the symbols of %s: %w", m.file, err)
		}
		for i, pc := range inside {
			places[pc] = newPlace(path.Base(m.file), frames[i])
		}
	}
	return places, nil
}

// newPlace takes the lines that addr2line prints: a function and its line, from the innermost out.
func newPlace(file string, frames []string) place {
	if len(frames) < 2 || frames[0] == "??" {
		return place{file: file, functions: []string{file}}
	}
	line, _, _ := strings.Cut(frames[1], " (discriminator")
	p := place{file: file, line: path.Join(path.Base(path.Dir(line)), path.Base(line))}
	for i := len(frames) - 2; i >= 0; i -= 2 {
		name, _, _ := strings.Cut(frames[i], "[") // Type arguments have slashes of their own.
		p.functions = append(p.functions, frames[i][strings.LastIndex(name, "/")+1:])
	}
	return p
}

func addr2line(m mapping, pcs []uint64) ([][]string, error) {
	frames := make([][]string, len(pcs))
	if !path.IsAbs(m.file) {
		return frames, nil
	}
	image, err := elf.Open(m.file)
	if err != nil {
		return nil, err
	}
	defer image.Close()
	var addresses strings.Builder
	for _, pc := range pcs {
		address := pc - m.start + m.offset
		for _, segment := range image.Progs {
			if segment.Type == elf.PT_LOAD && address-segment.Off < segment.Filesz {
				address += segment.Vaddr - segment.Off
				break
			}
		}
		fmt.Fprintf(&addresses, "%#x\n", address)
	}
	cmd := exec.Command("addr2line", "--addresses", "--functions", "--inlines", "--exe", m.file)
	cmd.Stdin = strings.NewReader(addresses.String())
	out, err := cmd.Output()
	i := -1
	for line := range strings.Lines(string(out)) {
		if strings.HasPrefix(line, "0x") {
			i++
		} else {
			frames[i] = append(frames[i], strings.TrimSpace(line))
		}
	}
	return frames, err
}
