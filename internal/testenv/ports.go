package testenv

import (
	"fmt"
	"net"
	"sync/atomic"
	"testing"
)

// Ranges lie above the product's default and below the kernel's ephemeral ports.
const (
	firstPort  = 26112
	rangeSize  = 64
	rangeCount = 100
)

// nextRange rotates, so that a test does not meet the lingering sockets of the one before.
var nextRange atomic.Uint32

// PortRange is an inclusive range of TCP ports.
type PortRange struct{ First, Last uint16 }

// String returns the range as a value of TCPVERBS_PORTS.
func (r PortRange) String() string { return fmt.Sprintf("%d-%d", r.First, r.Last) }

// Ports reserves 64 ports until the test ends, against tests in this process and in others.
func Ports(t testing.TB) PortRange {
	t.Helper()
	for range rangeCount {
		first := uint16(firstPort + nextRange.Add(1)%rangeCount*rangeSize)
		// An abstract socket's name is a lock that ends with its process.
		lock, err := net.ListenPacket("unixgram", fmt.Sprintf("@tcpverbs-test-ports-%d", first))
		if err == nil {
			t.Cleanup(func() { _ = lock.Close() })
			return PortRange{first, first + rangeSize - 1}
		}
	}
	t.Fatalf("all %d port ranges are reserved", rangeCount)
	return PortRange{}
}
