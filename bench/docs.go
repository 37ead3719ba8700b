package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/bench/internal/lab"
)

// undocumented matches the rows that say little to a reader of the docs who has seen their neighbours.
var undocumented = regexp.MustCompile(`^(stream/(read|send)-64k|habits/(compute|spin)-worst|epoll/send-.*|veth/(.*-epoll|.*-ucx)|raw/ring|go/(write-lat|read-lat|write-64))$`)

// summary is a table as the docs have it. A middle half follows its score, in brackets.
func (t table) summary(all results) string {
	grid := [][]string{{"Work", "tcpverbs", "Against", "Ratio"}}
	for _, r := range t.rows {
		if undocumented.MatchString(t.name + "/" + r.name) {
			continue
		}
		cells := r.cells(all)
		ours, ratio, spread := cells[0], cells[3], cells[4]
		if spread != "" {
			spread = " (" + strings.Replace(strings.ReplaceAll(spread, r.unit.symbol, ""), " to ", "–", 1) + ")"
		}
		if r.standsAlone() {
			ours += spread
		} else {
			ratio += spread
		}
		grid = append(grid, []string{r.work, ours, r.against, ratio})
	}
	return markdown(grid)
}

// rewritePage replaces the marked sections of performance.md, or changes nothing.
func rewritePage(docs string, sections map[string]string) error {
	path := filepath.Join(docs, "performance.md")
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	page := string(old)
	for name, text := range sections {
		start, end := "<!-- bench:"+name+" -->\n", "<!-- /bench -->"
		before, rest, started := strings.Cut(page, start)
		inside, after, ended := strings.Cut(rest, end)
		if !started || !ended || strings.Contains(inside, "<!-- bench:") {
			return fmt.Errorf("%s has no section from %q to %q", path, strings.TrimSpace(start), end)
		}
		page = before + start + text + end + after
	}
	return os.WriteFile(path, []byte(page), 0o644)
}

// describeMachine says what the figures were measured on.
func describeMachine(rounds int) string {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only on a bad pointer.
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	cpu := unix.ByteSliceToString(name.Machine[:])
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpuinfo); m != nil {
		cpu = string(m[1])
	}
	if strings.Contains(string(cpuinfo), " hypervisor") {
		cpu += ", in a virtual machine"
	}
	kernel := regexp.MustCompile(`^\d+\.\d+`).FindString(unix.ByteSliceToString(name.Release[:]))
	text := fmt.Sprintf("The median of %d rounds. Hardware: %d cores, %s.\nLinux %s, %s congestion control, %s",
		rounds, runtime.NumCPU(), cpu, kernel, lab.CC, runtime.Version())
	for _, p := range [][2]string{{"perftest", "perftest"}, {"UCX", "ucx-utils"}, {"libfabric", "libfabric-bin"}, {"Open MPI", "openmpi-bin"}} {
		if version, err := exec.Command("dpkg-query", "--show", "--showformat=${source:Upstream-Version}", p[1]).Output(); err == nil {
			text += fmt.Sprintf(", %s %s", p[0], version)
		}
	}
	return text + ".\n"
}
