package doctor

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
)

const rebuild = `Build tcpverbs again on this machine, and install it with "make install".`

// shell stands for the programs of this system.
const shell = "/bin/sh"

func checkLibraries(report func(Finding)) {
	libs, err := launch.Find()
	if missing, isMissing := errors.AsType[*launch.MissingError](err); isMissing {
		report(fail("libraries", err.Error(), missing.Advice()...))
		return
	}
	if err != nil {
		report(fail("libraries", err.Error(), "Install tcpverbs where this user can read it."))
		return
	}
	_, err = launch.Inspect(shell, libs)
	if old, isOld := errors.AsType[*launch.LibcError](err); isOld {
		report(fail("C library", err.Error(), old.Advice()...))
		return
	}
	ours, err := readExports(libs.Path(launch.Front))
	if err == nil {
		err = tryLoading(libs)
	}
	if err != nil {
		report(fail("libraries", err.Error(), rebuild))
		return
	}
	report(ok("libraries", "%s", libs))

	stock := findStock(launch.Front, ours.machine)
	for _, path := range stock {
		report(compare(path, ours))
	}
	if len(stock) == 0 {
		report(ok("rdma-core", "not installed; programs need only our libibverbs"))
	}
	if cm := findStock("librdmacm.so.1", ours.machine); len(cm) > 0 {
		report(ok("rdma_cm", "through %s", cm[0]))
	} else {
		report(warn("rdma_cm", "librdmacm.so.1 is not installed", "C programs that use rdma_cm need it: apt install librdmacm1"))
	}
}

// tryLoading has the dynamic loader resolve both libraries, as "ldd -r" does.
func tryLoading(libs launch.Libraries) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, shell, "-c", ":")
	cmd.Env = []string{
		"LD_TRACE_LOADED_OBJECTS=1", "LD_WARN=1", "LD_BIND_NOW=1",
		"LD_LIBRARY_PATH=" + string(libs), "LD_PRELOAD=" + launch.Front + ":" + launch.Engine,
	}
	var complaints strings.Builder
	cmd.Stderr = &complaints
	listing, err := cmd.Output()
	if errors.Is(err, os.ErrNotExist) {
		return nil // an image with no shell; there is nothing to ask
	}
	// A missing library or version is only a line of the listing.
	missing := regexp.MustCompile(`(?m)\S.*not found.*\n`).Find(listing)
	if first, _, _ := strings.Cut(string(missing)+complaints.String(), "\n"); first != "" {
		return fmt.Errorf("they do not load: %s", first)
	}
	return err
}

// findStock returns the copies of a library of rdma-core that programs here may
// have been built against: the system's, and any on the user's paths.
func findStock(name string, machine elf.Machine) []string {
	dirs := filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	if prefix := os.Getenv("CONDA_PREFIX"); prefix != "" {
		dirs = append(dirs, prefix+"/lib")
	}
	multiarch, _ := filepath.Glob("/usr/lib/*-linux-gnu*") // the pattern is well formed
	var found []string
	for _, dir := range slices.Concat(dirs, multiarch, []string{"/usr/local/lib", "/usr/lib64", "/usr/lib"}) {
		path, err := filepath.EvalSymlinks(filepath.Join(dir, name))
		if err != nil || slices.Contains(found, path) {
			continue
		}
		if _, err := os.Stat(filepath.Join(filepath.Dir(path), launch.Engine)); err == nil {
			continue // one of ours
		}
		if e, err := readExports(path); err == nil && e.machine == machine {
			found = append(found, path)
		}
	}
	return found
}

func compare(path string, ours exports) Finding {
	theirs, err := readExports(path)
	if err != nil {
		return warn("rdma-core", err.Error(), "Install rdma-core again.")
	}
	if missing := ours.lack(theirs); len(missing) > 0 {
		return warn("rdma-core", fmt.Sprintf("%s has symbols that we lack: %s", path, some(missing)),
			"A program that needs one will not start. Upgrade tcpverbs, or add the names",
			"to provider/cabi/front/symbols.txt and build it again.")
	}
	return ok("rdma-core", "%s has no symbol that we lack", path)
}

// exports is what a shared library defines.
type exports struct {
	machine  elf.Machine
	symbols  []elf.Symbol
	versions []string
}

func readExports(path string) (exports, error) {
	f, err := elf.Open(path)
	if err != nil {
		return exports{}, fmt.Errorf("%s: %w", path, err)
	}
	defer f.Close()
	symbols, err := f.DynamicSymbols()
	if err != nil {
		return exports{}, fmt.Errorf("%s: %w", path, err)
	}
	e := exports{machine: f.Machine, symbols: slices.DeleteFunc(symbols, func(s elf.Symbol) bool {
		return s.Section == elf.SHN_UNDEF || s.Section == elf.SHN_ABS // imports, and the names of versions
	})}
	versions, _ := f.DynamicVersions() // a library need have none
	for _, v := range versions {
		if v.Flags&elf.VER_FLG_BASE == 0 {
			e.versions = append(e.versions, v.Name)
		}
	}
	return e, nil
}

// lack lists what a program built against other may ask for and not find in e.
func (e exports) lack(other exports) []string {
	var missing []string
	for _, v := range other.versions {
		if !slices.Contains(e.versions, v) {
			missing = append(missing, v)
		}
	}
	for _, want := range other.symbols {
		if want.HasVersion && want.VersionIndex.IsHidden() {
			continue // kept for programs of before 2007; nothing links to it now
		}
		// The loader lets a name with no version stand for any version.
		if !slices.ContainsFunc(e.symbols, func(s elf.Symbol) bool {
			return s.Name == want.Name && (s.Version == want.Version || !slices.Contains(e.versions, s.Version))
		}) {
			missing = append(missing, strings.TrimSuffix(want.Name+"@"+want.Version, "@"))
		}
	}
	slices.Sort(missing)
	return missing
}
