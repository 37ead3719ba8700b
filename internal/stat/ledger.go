package stat

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
)

// Traffic is what a device has carried.
type Traffic struct {
	SentMessages     uint64 `json:"sent_messages"`
	SentBytes        uint64 `json:"sent_bytes"`
	ReceivedMessages uint64 `json:"received_messages"`
	ReceivedBytes    uint64 `json:"received_bytes"`
}

// Add adds other to t.
func (t *Traffic) Add(other Traffic) {
	t.SentMessages += other.SentMessages
	t.SentBytes += other.SentBytes
	t.ReceivedMessages += other.ReceivedMessages
	t.ReceivedBytes += other.ReceivedBytes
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

// Retire adds the traffic of a device that is closing to its address's ledger. There is
// one only once somebody has asked for Retired.
func Retire(addr string, t Traffic) { ledger(addr, 0, t) }

// Retired returns the traffic of the devices at an address that have closed since it was first asked for.
func Retired(addr string) Traffic { return ledger(addr, os.O_CREATE, Traffic{}) }

func ledger(addr string, create int, more Traffic) (sum Traffic) {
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
		_ = binary.Read(f, binary.BigEndian, &sum) // a new one is empty
		sum.Add(more)
		record, err := binary.Append(nil, binary.BigEndian, sum)
		_, failure := f.WriteAt(record, 0)
		return errors.Join(err, failure)
	}
	fds.Briefly(func() {
		for _, path := range Places("traffic at " + addr) {
			if update(path) == nil {
				return
			}
		}
	})
	return sum
}
