package perf_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs-perf/internal/perf"
	"github.com/tcpverbs/tcpverbs/provider"
)

// BenchmarkProfile is the work from which "make profile" records the CPU profile that guides the
// compiler: both ends of each test, on each link within a host.
func BenchmarkProfile(b *testing.B) {
	for b.Loop() {
		require.NoError(b, errors.Join(run("tcp"), run("shm")))
	}
}

func run(link string) error {
	device, err := provider.Open(provider.WithAddr("127.0.0.1"), provider.WithLocal(link))
	if err != nil {
		return err
	}
	defer device.Close()
	client, hangUp, err := connect(perf.Side{Device: device})
	if err != nil {
		return err
	}
	for _, test := range perf.Tests {
		// Only for small messages is the time ours rather than the kernel's.
		spec := perf.Spec{Test: test, Size: 64, QPs: 1, Depth: 128}
		if strings.HasPrefix(test, "atomic") {
			spec.Size = 8
		}
		if _, err := client.Measure(context.Background(), spec, perf.Length{Duration: 2500 * time.Millisecond}); err != nil {
			return err
		}
	}
	return hangUp()
}

// connect returns a client of a server that it has started, and a function that ends both.
func connect(side perf.Side) (*perf.Client, func() error, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	near, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		return nil, nil, err
	}
	far, err := listener.AcceptTCP()
	if err != nil {
		return nil, nil, err
	}
	served := make(chan error, 1)
	go func() { served <- side.Serve(context.Background(), far) }()
	client, err := side.NewClient(near)
	return client, func() error { return errors.Join(near.Close(), <-served) }, err
}
