// Tlsstream is the benchmark's baseline for keyed traffic: a plain crypto/tls stream.
//
//	tlsstream SIZE COUNT PORT [HOST]
//
// The end that is given a host writes COUNT messages, and prints the rate at which they were read.
package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "tlsstream:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 3 {
		return errors.New("usage: tlsstream SIZE COUNT PORT [HOST]")
	}
	size, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	count, err := strconv.Atoi(args[1])
	if err != nil {
		return err
	}
	if len(args) == 3 {
		return receive(":"+args[2], make([]byte, size), count)
	}
	return send(net.JoinHostPort(args[3], args[2]), make([]byte, size), count)
}

func send(addr string, message []byte, count int) error {
	conn, err := tls.Dial("tcp", addr, &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		DynamicRecordSizingDisabled: true,
		InsecureSkipVerify:          true, // Only the record layer is measured.
	})
	if err != nil {
		return err
	}
	start := time.Now()
	for range count {
		if _, err := conn.Write(message); err != nil {
			return err
		}
	}
	if _, err := io.ReadFull(conn, message[:1]); err != nil {
		return err
	}
	rate := float64(count) / time.Since(start).Seconds()
	fmt.Printf("rate=%f\nbandwidth=%f\n", rate, rate*float64(len(message)))
	return nil
}

func receive(addr string, message []byte, count int) error {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return err
	}
	template := new(x509.Certificate)
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return err
	}
	listener, err := tls.Listen("tcp", addr, &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: private}},
	})
	if err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	for range count {
		if _, err := io.ReadFull(conn, message); err != nil {
			return err
		}
	}
	_, err = conn.Write(message[:1])
	return err
}
