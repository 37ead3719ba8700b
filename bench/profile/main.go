// Command profile writes the CPU profile that guides the compiler to standard
// output. It runs both ends of each test of tcpverbs-perf, on each link within a host.
package main

import (
	"context"
	"errors"
	"log"
	"net"
	"os"
	"runtime/pprof"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/perf"
	"github.com/tcpverbs/tcpverbs/provider"
)

func main() {
	err := pprof.StartCPUProfile(os.Stdout)
	if err == nil {
		err = errors.Join(run("tcp"), run("shm"))
	}
	if pprof.StopCPUProfile(); err != nil {
		log.Fatal(err)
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
