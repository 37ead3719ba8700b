package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Root returns the top directory of the checkout.
func Root(t testing.TB) string {
	t.Helper()
	dir, err := findRoot()
	require.NoError(t, err)
	return dir
}

// Built returns the path of a file under build/, such as "bin/tcpverbs". The first call runs
// make, unless TESTENV_BUILT says that the build is up to date.
func Built(t testing.TB, name string) string {
	t.Helper()
	require.NoError(t, build())
	return filepath.Join(Root(t), "build", name)
}

// CompileC compiles the C file src into a temporary directory and returns the program's path.
// Libraries go in flags, as in "-libverbs".
func CompileC(t testing.TB, src string, flags ...string) string {
	t.Helper()
	Need(t, "cc")
	program := filepath.Join(t.TempDir(), strings.TrimSuffix(filepath.Base(src), ".c"))
	args := slices.Concat([]string{"-O1", "-g", "-Wall", "-Wextra", "-Werror", "-o", program, src}, sysrootFlags(), flags)
	out, err := exec.Command("cc", args...).CombinedOutput()
	require.NoError(t, err, "compiling %s:\n%s", src, out)
	return program
}

// startDir is noted early, since a test may change directory.
var startDir, _ = os.Getwd()

func findRoot() (string, error) {
	for dir := startDir; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("the test was not started inside the checkout")
}

var build = sync.OnceValue(func() error {
	if os.Getenv("TESTENV_BUILT") != "" {
		return nil
	}
	root, err := findRoot()
	if err != nil {
		return err
	}
	// Test packages run side by side, and take turns by locking the checkout's directory.
	lock, err := os.Open(root)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("locking %s: %w", root, err)
	}
	if out, err := exec.Command("make", "-C", root).CombinedOutput(); err != nil {
		return fmt.Errorf("make (tests have no network; run it yourself if it needs one): %w\n%s", err, out)
	}
	return nil
})
