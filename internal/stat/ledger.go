package stat

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/hw"
)

// Traffic is what a device has carried.
type Traffic struct {
	SentMessages     uint64 `json:"sent_messages"`
	SentBytes        uint64 `json:"sent_bytes"`
	ReceivedMessages uint64 `json:"received_messages"`
	ReceivedBytes    uint64 `json:"received_bytes"`

	HW hw.Counts `json:"hw_counters"`
}

// Add adds other to t.
func (t *Traffic) Add(other Traffic) {
	t.SentMessages += other.SentMessages
	t.SentBytes += other.SentBytes
	t.ReceivedMessages += other.ReceivedMessages
	t.ReceivedBytes += other.ReceivedBytes
	t.HW.Add(&other.HW)
}

// Places returns where this user's processes in this network namespace may keep what they
// share about a subject, best first.
func Places(subject string) (paths []string) {
	namespace, _ := os.Readlink("/proc/self/ns/net")
	name := fmt.Sprintf("tcpverbs-%d-%.8x", os.Geteuid(), sha256.Sum256([]byte(namespace+subject)))
	for _, parent := range []string{os.Getenv("XDG_RUNTIME_DIR"), "/dev/shm", os.TempDir()} {
		if filepath.IsAbs(parent) {
			paths = append(paths, filepath.Join(parent, name))
		}
	}
	return paths
}

// IsOurs keeps another user from planting something at one of the Places.
func IsOurs(info os.FileInfo) bool { return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() }

// Label tells a device from the machine's others, in any process. Our own names follow the settings, and cards share addresses.
func Label(name, addr string) string {
	if strings.HasPrefix(name, "tcpverbs") {
		return addr
	}
	return addr + " " + name
}

// Retire adds the traffic of a device that is closing to the ledger of its label. Unless
// it is to start one, there is one only once somebody has asked for Retired.
func Retire(label string, t Traffic, start bool) {
	create := 0
	if start {
		create = os.O_CREATE
	}
	ledger(label, create, t)
}

// Retired returns the traffic of the devices with a label that have closed since there has been a ledger.
func Retired(label string) Traffic { return ledger(label, os.O_CREATE, Traffic{}) }

func ledger(label string, create int, more Traffic) (sum Traffic) {
	if fds.CheckFileSize(uint64(binary.Size(sum))) != nil {
		return sum
	}
	update := func(path string) error {
		f, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW|create, 0o600)
		if err != nil {
			return err
		}
		defer f.Close()
		if info, err := f.Stat(); err != nil || !IsOurs(info) || !info.Mode().IsRegular() {
			return os.ErrPermission
		}
		_ = unix.Flock(int(f.Fd()), unix.LOCK_EX)
		record := make([]byte, binary.Size(sum))
		_, _ = f.ReadAt(record, 0) // a new one is empty, and an earlier release's is short
		_, _ = binary.Decode(record, binary.BigEndian, &sum)
		sum.Add(more)
		_, err = binary.Encode(record, binary.BigEndian, sum)
		_, failure := f.WriteAt(record, 0)
		return errors.Join(err, failure)
	}
	fds.Briefly(func() {
		for _, path := range Places("traffic at " + label) {
			if update(path) == nil {
				return
			}
		}
	})
	return sum
}
