// Kv is a key-value store that serves GET in two ways: by a send and its reply, as
// RAMCloud does, and by a one-sided read, as FaRM does. The client prints the
// latency of each.
//
//	kv                  both ends, on loopback
//	kv serve HOST:PORT
//	kv measure HOST:PORT
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"github.com/tcpverbs/tcpverbs/provider"
)

func main() {
	log.SetFlags(0)
	if err := run(context.Background(), os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string) error {
	var options []provider.Option
	if len(args) == 0 {
		args, options = []string{"both", "127.0.0.1:0"}, append(options, provider.WithAddr("127.0.0.1"))
	} else if len(args) != 2 || args[0] != "serve" && args[0] != "measure" {
		return errors.New("usage: kv [serve|measure HOST:PORT]")
	}
	dev, err := provider.Open(options...)
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	if args[0] == "measure" {
		return measure(ctx, pd, args[1])
	}
	listener, err := pd.Listen(ctx, args[1])
	if err != nil {
		return err
	}
	fmt.Println("serving at", listener.Addr())
	if args[0] == "serve" {
		return serve(ctx, pd, listener)
	}
	ended := make(chan error, 2)
	go func() { ended <- serve(ctx, pd, listener) }()
	go func() { ended <- measure(ctx, pd, listener.Addr().String()) }()
	return <-ended
}

func measure(ctx context.Context, pd *provider.PD, address string) error {
	const keys = 2000
	c, err := dial(ctx, pd, address)
	for i := 0; i < keys && err == nil; i++ {
		_, err = c.call(ctx, opPut, fmt.Sprint("key ", i), fmt.Sprint("value ", i))
	}
	if err != nil {
		return err
	}
	for _, way := range []struct {
		name string
		get  func(context.Context, string) (string, error)
	}{{"send and reply", c.getBySend}, {"one-sided read", c.getByRead}} {
		if _, err := way.get(ctx, "absent"); !errors.Is(err, errNotFound) {
			return errors.Join(errors.New("an absent key was not reported so"), err)
		}
		times := make([]time.Duration, keys)
		for i := range times {
			key, start := fmt.Sprint("key ", i), time.Now()
			value, err := way.get(ctx, key)
			times[i] = time.Since(start)
			if err != nil || value != fmt.Sprint("value ", i) {
				return errors.Join(fmt.Errorf("%s gave %q", key, value), err)
			}
		}
		slices.Sort(times)
		fmt.Printf("GET by %s: median %v\n", way.name, times[keys/2].Round(100*time.Nanosecond))
	}
	return c.conn.Close()
}
