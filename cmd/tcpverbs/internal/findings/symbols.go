package findings

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"slices"

	"github.com/tcpverbs/tcpverbs/internal/report"
)

// This file turns addresses into functions, files and lines.

// A module is a program or a library. Any of its parts may be missing.
type module struct {
	segments []elf.ProgHeader
	symbols  []elf.Symbol
	debug    *dwarf.Data
}

func openELF(path string) *elf.File {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	f, _ := elf.Open(path)
	return f
}

func readModule(path string) (m module) {
	f := openELF(path)
	if f == nil {
		return m
	}
	defer f.Close()
	for _, p := range f.Progs {
		m.segments = append(m.segments, p.ProgHeader)
	}
	m.symbols, _ = f.DynamicSymbols()
	const idAt = 16 // after the note's header and its name
	if note := f.Section(".note.gnu.build-id"); note != nil && f.Section(".debug_info") == nil {
		if id, _ := note.Data(); len(id) > idAt+1 {
			if apart := openELF(fmt.Sprintf("/usr/lib/debug/.build-id/%x/%x.debug", id[idAt:idAt+1], id[idAt+1:])); apart != nil {
				defer apart.Close()
				f = apart
			}
		}
	}
	all, _ := f.Symbols()
	m.symbols = append(all, m.symbols...)
	m.debug, _ = f.DWARF()
	return m
}

// explain returns the frames of one return address: more than one where calls were inlined.
func (m *module) explain(f report.Frame) []report.Frame {
	i := slices.IndexFunc(m.segments, func(p elf.ProgHeader) bool { return p.Type == elf.PT_LOAD && f.Offset-p.Off < p.Filesz })
	if i < 0 {
		return []report.Frame{f}
	}
	pc := f.Offset - m.segments[i].Off + m.segments[i].Vaddr - 1
	for _, s := range m.symbols {
		if elf.ST_TYPE(s.Info) == elf.STT_FUNC && pc-s.Value < s.Size {
			f.Function, f.FunctionOffset = s.Name, pc+1-s.Value
			break
		}
	}
	if m.debug == nil {
		return []report.Frame{f}
	}
	entries := m.debug.Reader()
	unit, err := entries.SeekPC(pc)
	if err != nil {
		return []report.Frame{f}
	}
	lines, _ := m.debug.LineReader(unit)
	if lines == nil {
		return []report.Frame{f}
	}
	f.File, f.Line = lineOf(lines, pc)
	var frames []report.Frame
	for _, call := range slices.Backward(m.callsAt(entries, pc)) {
		f.Function = m.nameOf(call)
		frames = append(frames, f)
		file, _ := call.Val(dwarf.AttrCallFile).(int64)
		line, _ := call.Val(dwarf.AttrCallLine).(int64)
		if files := lines.Files(); uint64(file) < uint64(len(files)) && files[file] != nil {
			f.File, f.Line = files[file].Name, int(line)
		}
	}
	if frames == nil {
		return []report.Frame{f}
	}
	return frames
}

// lineOf reads the whole table, whose sequences come in any order.
func lineOf(lines *dwarf.LineReader, pc uint64) (file string, line int) {
	for last, next := (dwarf.LineEntry{EndSequence: true}), (dwarf.LineEntry{}); lines.Next(&next) == nil; last = next {
		if !last.EndSequence && last.File != nil && last.Address <= pc && pc < next.Address {
			file, line = last.File.Name, last.Line
		}
	}
	return file, line
}

// callsAt returns the function of a unit that has pc, and then the calls that are inlined there, from the outermost.
func (m *module) callsAt(entries *dwarf.Reader, pc uint64) (calls []*dwarf.Entry) {
	for e, _ := entries.Next(); e != nil && e.Tag != dwarf.TagCompileUnit; e, _ = entries.Next() {
		if e.Tag != dwarf.TagSubprogram && e.Tag != dwarf.TagInlinedSubroutine {
			continue
		}
		if ranges, _ := m.debug.Ranges(e); slices.ContainsFunc(ranges, func(r [2]uint64) bool { return r[0] <= pc && pc < r[1] }) {
			calls = append(calls, e)
		}
	}
	return calls
}

func (m *module) nameOf(e *dwarf.Entry) string {
	const longestChain = 4
	for range longestChain {
		if name, ok := e.Val(dwarf.AttrName).(string); ok {
			return name
		}
		at, ok := e.Val(dwarf.AttrAbstractOrigin).(dwarf.Offset)
		if !ok {
			at, _ = e.Val(dwarf.AttrSpecification).(dwarf.Offset)
		}
		entries := m.debug.Reader()
		entries.Seek(at)
		if e, _ = entries.Next(); e == nil || at == 0 {
			break
		}
	}
	return ""
}
