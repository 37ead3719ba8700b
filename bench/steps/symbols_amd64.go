package main

import (
	"debug/dwarf"
	"debug/elf"
	"debug/gosym"
	"fmt"
	"path"
	"slices"
	"strings"
)

// A place is where an instruction comes from.
type place struct {
	file string
	// functions runs from the one that has a symbol, or else the file, to the innermost that was
	// inlined into it.
	functions []string
	// folder and line are of the innermost source, and empty if that is unknown.
	folder, line string
}

func (p *place) setLine(file string, line int) {
	p.folder = path.Base(path.Dir(file))
	p.line = fmt.Sprintf("%s/%s:%d", p.folder, path.Base(file), line)
}

// locate finds the place of each instruction.
func locate(pid int, pcs []uint64) (map[uint64]*place, error) {
	code, err := codeOf(pid)
	if err != nil {
		return nil, err
	}
	places := map[uint64]*place{}
	for _, pc := range pcs {
		places[pc] = &place{file: "no file", functions: []string{"no file"}}
	}
	for _, m := range code {
		var in sites
		for _, pc := range pcs {
			if name := path.Base(m.file); m.has(pc) {
				places[pc] = &place{file: name, functions: []string{name}}
				in = append(in, site{pc - m.start + m.offset, places[pc]})
			}
		}
		if len(in) > 0 && path.IsAbs(m.file) {
			if err := in.describe(m.file); err != nil {
				return nil, fmt.Errorf("reading the symbols of %s: %w", m.file, err)
			}
		}
	}
	return places, nil
}

// A site is an instruction of one file, and its place, which is yet to be filled in.
type site struct {
	addr uint64
	*place
}

type sites []site

// within needs the sites to be sorted.
func (s sites) within(start, end uint64) sites {
	find := func(addr uint64) int {
		i, _ := slices.BinarySearchFunc(s, addr, func(at site, addr uint64) int { return int(at.addr - addr) })
		return i
	}
	return s[find(start):find(max(start, end))]
}

// describe fills in sites that are given by their offsets in the file.
func (s sites) describe(file string) error {
	image, err := elf.Open(file)
	if err != nil {
		return err
	}
	defer image.Close()
	for i := range s {
		for _, segment := range image.Progs {
			if segment.Type == elf.PT_LOAD && s[i].addr-segment.Off < segment.Filesz {
				s[i].addr += segment.Vaddr - segment.Off
				break
			}
		}
	}
	slices.SortFunc(s, func(a, b site) int { return int(a.addr - b.addr) })

	// A stripped file has only the exported ones.
	exported, _ := image.DynamicSymbols()
	all, _ := image.Symbols()
	for _, symbol := range append(exported, all...) {
		if symbol.Name == "runtime.text" {
			if err := s.addGoLines(image, symbol.Value); err != nil {
				return err
			}
		}
		for _, at := range s.within(symbol.Value, symbol.Value+symbol.Size) {
			at.functions[0] = shorten(symbol.Name)
		}
	}
	if image.Section(".debug_info") == nil {
		return nil
	}
	debug, err := image.DWARF()
	if err != nil {
		return err
	}
	return s.addSource(debug)
}

// addGoLines reads the table that Go's tracebacks use, which a file without DWARF still has.
func (s sites) addGoLines(image *elf.File, text uint64) error {
	section := image.Section(".gopclntab")
	if section == nil {
		return nil
	}
	data, err := section.Data()
	if err != nil {
		return err
	}
	table, err := gosym.NewTable(nil, gosym.NewLineTable(data, text))
	if err != nil {
		return err
	}
	for _, at := range s {
		if file, line, function := table.PCToLine(at.addr); function != nil {
			at.setLine(file, line)
		}
	}
	return nil
}

func (s sites) addSource(debug *dwarf.Data) error {
	for entries := debug.Reader(); ; {
		entry, err := entries.Next()
		if entry == nil {
			return err
		}
		switch entry.Tag {
		case dwarf.TagCompileUnit:
			if lines, _ := debug.LineReader(entry); lines != nil {
				s.addLines(lines)
			}
		case dwarf.TagInlinedSubroutine:
			ranges, _ := debug.Ranges(entry)
			for _, r := range ranges {
				for _, at := range s.within(r[0], r[1]) {
					at.functions = append(at.functions, inlinedName(debug, entry))
				}
			}
		}
	}
}

func (s sites) addLines(lines *dwarf.LineReader) {
	last := dwarf.LineEntry{EndSequence: true}
	for next := last; lines.Next(&next) == nil; last = next {
		if last.EndSequence || last.File == nil {
			continue
		}
		for _, at := range s.within(last.Address, next.Address) {
			at.setLine(last.File.Name, last.Line)
		}
	}
}

func inlinedName(debug *dwarf.Data, call *dwarf.Entry) string {
	origin, _ := call.Val(dwarf.AttrAbstractOrigin).(dwarf.Offset)
	entries := debug.Reader()
	entries.Seek(origin)
	if entry, _ := entries.Next(); entry != nil {
		if name, ok := entry.Val(dwarf.AttrName).(string); ok {
			return shorten(name)
		}
	}
	return "unnamed"
}

// shorten drops the folders of a Go name, and its type arguments.
func shorten(name string) string {
	if open, end := strings.Index(name, "["), strings.LastIndex(name, "]"); 0 <= open && open < end {
		name = name[:open] + name[end+1:]
	}
	return name[strings.LastIndex(name, "/")+1:]
}
