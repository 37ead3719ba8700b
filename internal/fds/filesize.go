package fds

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// CheckFileSize fails if "ulimit -f" forbids a file of that size. The write itself would end the program with SIGXFSZ.
func CheckFileSize(size uint64) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) == nil && limit.Cur < size {
		return fmt.Errorf(`%w: it takes %d bytes, and "ulimit -f" allows %d`, unix.EFBIG, size, limit.Cur)
	}
	return nil
}
