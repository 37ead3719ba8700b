package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// printProfile prints the mean message by package, function and line, and three messages in order.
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
		path  func(*place) []string
	}{
		{"package", func(p *place) []string { return []string{cmp.Or(p.folder, p.file)} }},
		{"function", func(p *place) []string { return p.functions[:1] }},
		{"function and line", func(p *place) []string { return append(slices.Clone(p.functions), cmp.Or(p.line, "no line")) }},
	} {
		fmt.Printf("\n== By %s\n", view.title)
		var root tally
		for pc, count := range counts {
			root.add(view.path(places[pc]), count)
		}
		root.print("")
	}
	printInOrder("shortest", messages[0].pcs, places)
	printInOrder("middling", middling.pcs, places)
	printInOrder("longest", messages[len(messages)-1].pcs, places)
	return nil
}

func printInOrder(title string, pcs []uint64, places map[uint64]*place) {
	fmt.Printf("\n== The %s message in order\n", title)
	for done := 0; done < len(pcs); {
		first, p := done, places[pcs[done]]
		for done < len(pcs) && places[pcs[done]].functions[0] == p.functions[0] {
			done++
		}
		fmt.Printf("%6d %5d  %s  %s\n", first, done-first, p.functions[0], p.line)
	}
}

// A tally is a count and its parts.
type tally struct {
	count float64
	parts map[string]*tally
}

func (t *tally) add(path []string, count float64) {
	t.count += count
	if len(path) == 0 {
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
