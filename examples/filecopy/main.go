// Filecopy copies a file by one-sided writes.
//
//	filecopy receive HOST:PORT FILE
//	filecopy send HOST:PORT FILE
//
// The sender gives the size as it dials. The receiver maps a new file of that size,
// answers with its key, and then has nothing to do until the last write's
// immediate says that the rest has landed.
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"syscall"

	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const chunk, depth = 1 << 20, 8

func main() {
	log.SetFlags(0)
	roles := map[string]func(context.Context, *provider.PD, string, string) error{"send": send, "receive": receive}
	if len(os.Args) != 4 || roles[os.Args[1]] == nil {
		log.Fatal("usage: filecopy send|receive HOST:PORT FILE")
	}
	dev, err := provider.Open()
	if err != nil {
		log.Fatal(err)
	}
	pd, err := dev.AllocPD()
	if err == nil {
		err = roles[os.Args[1]](context.Background(), pd, os.Args[2], os.Args[3])
	}
	if err = errors.Join(err, dev.Close()); err != nil {
		log.Fatal(err)
	}
}

func receive(ctx context.Context, pd *provider.PD, address, path string) (err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err != nil {
			_ = os.Remove(path) // a part of a file would pass for the whole
		}
	}()
	listener, err := pd.Listen(ctx, address)
	if err != nil {
		return err
	}
	fmt.Println("waiting at", listener.Addr())
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	var size int64
	if _, err := binary.Decode(request.PrivateData(), binary.BigEndian, &size); err != nil {
		return errors.Join(errors.New("the sender gave no size"), request.Reject(nil))
	}
	mr, err := mapFile(pd, file, size)
	if err != nil {
		return errors.Join(err, request.Reject(nil))
	}
	conn, err := request.Accept(ctx, provider.ConnAttr{
		PrivateData: binary.BigEndian.AppendUint32(nil, mr.RKey()),
		Prepare:     func(qp *provider.QP) error { return qp.PostRecv(verbs.RecvWR{}) },
	})
	if err != nil {
		return err
	}
	if _, err := conn.RecvCQ().Next(ctx); err != nil {
		return fmt.Errorf("the sender stopped early: %w", err)
	}
	fmt.Println("received", size, "bytes")
	return mr.Close()
}

// mapFile gives the file room, and registers it so that an address is an offset in it.
func mapFile(pd *provider.PD, file *os.File, size int64) (mr *provider.MR, err error) {
	var pages []byte
	if size != 0 {
		if err := syscall.Fallocate(int(file.Fd()), 0, 0, size); err != nil {
			return nil, fmt.Errorf("making room for %d bytes: %w", size, err)
		}
		if pages, err = syscall.Mmap(int(file.Fd()), 0, int(size), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED); err != nil {
			return nil, err
		}
	}
	return pd.RegMR(pages, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessZeroBased)
}

func send(ctx context.Context, pd *provider.PD, address, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	size := uint64(info.Size())
	mr, err := pd.RegMR(make([]byte, depth*chunk), 0)
	if err != nil {
		return err
	}
	conn, err := pd.Dial(ctx, address, provider.ConnAttr{QP: provider.QPInitAttr{SignalAll: true}, PrivateData: binary.BigEndian.AppendUint64(nil, size)})
	if err != nil {
		return err
	}
	write := verbs.SendWR{Opcode: verbs.OpWrite}
	if _, err := binary.Decode(conn.PeerData(), binary.BigEndian, &write.RKey); err != nil {
		return errors.New("the receiver gave no key")
	}
	for posted, done := 0, 0; write.Opcode == verbs.OpWrite || done < posted; {
		if write.Opcode != verbs.OpWrite || posted-done == depth { // a buffer is free once its write completes
			if _, err := conn.SendCQ().Next(ctx); err != nil {
				return err
			}
			done++
			continue
		}
		write.RemoteAddr = uint64(posted) * chunk
		at, length := posted%depth*chunk, int(min(chunk, size-write.RemoteAddr))
		if _, err := io.ReadFull(file, mr.Bytes()[at:][:length]); err != nil {
			return err
		}
		if write.SGList = []verbs.SGE{mr.SGE(at, length)}; write.RemoteAddr+uint64(length) == size {
			write.Opcode = verbs.OpWriteImm
		}
		if err := conn.PostSend(write); err != nil {
			return err
		}
		posted++
	}
	return nil
}
