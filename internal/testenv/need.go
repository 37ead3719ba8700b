package testenv

import (
	"os"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Patience bounds every wait. It is far above what any step takes on a loaded machine.
const Patience = 90 * time.Second

// Skip skips the test with a reason. When CI is set it fails instead: there, everything must run.
func Skip(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("CI allows no skip: "+format, args...)
	}
	t.Skipf(format, args...) //nolint:forbidigo // the one place
}

// Need skips the test unless every program is installed.
func Need(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			Skip(t, "%s is not installed", program)
		}
	}
}

// Links holds the values of TCPVERBS_LOCAL that name a link.
var Links = []string{"tcp", "shm"}

// Engines runs test once for each I/O engine, as a subtest. io is a value of TCPVERBS_IO.
func Engines(t *testing.T, test func(t *testing.T, io string)) {
	t.Helper()
	for _, io := range []string{"uring", "epoll"} {
		t.Run(io, func(t *testing.T) {
			if io == "uring" {
				if err := probeRing(); err != nil {
					Skip(t, "io_uring is forbidden here: %v", err)
				}
			}
			test(t, io)
		})
	}
}

// Eventually polls done, on the calling goroutine, until it reports true. It fails the test
// after Patience. It waits for a state to come about, and is not for trying something until it works.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 100 * time.Microsecond; !done(); pause = min(2*pause, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

// probeRing offers io_uring_setup a null pointer: only a kernel that allows the call reads it.
func probeRing() error {
	if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, 0, 0); errno != unix.EFAULT {
		return errno
	}
	return nil
}
