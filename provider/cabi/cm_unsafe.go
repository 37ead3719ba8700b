package main

// #include "abi.h"
import "C"

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/discovery"
	"github.com/tcpverbs/tcpverbs/provider/cabi/internal/ucma"
)

// cmServer answers librdmacm, from its first event channel on.
var (
	cmServer atomic.Pointer[ucma.Server]
	cmStart  sync.Mutex
)

func startCM() (*ucma.Server, error) {
	cmStart.Lock()
	defer cmStart.Unlock()
	if cmServer.Load() == nil {
		devices, err := findDevices()
		if err == nil {
			err = host.Open(devices...)
		}
		if err != nil {
			return nil, err
		}
		h := devices[0]
		if _, err := h.Faults.Add(h.Settings.Faults); err != nil {
			return nil, err
		}
		manager, guids := kmodshim.NewManager(devices), []uint64{}
		for _, h := range devices {
			guids = append(guids, h.GUID())
			h.Watch(func(_, _ host.Port) { manager.AddressesChanged() })
		}
		stat.AlsoInject.Store(new(func(rules string) error {
			plan, err := inject.Parse(rules)
			if err == nil {
				_, err = h.Faults.Add(plan)
			}
			return err
		}))
		server := ucma.New(manager, guids, ownMemory{}, h.Log)
		server.Trace = h.Trace
		cmServer.Store(server)
	}
	return cmServer.Load(), nil
}

// ownMemory follows librdmacm's pointers.
type ownMemory struct{}

func (ownMemory) Read(addr uint64, p []byte) error {
	if addr == 0 {
		return syscall.EFAULT
	}
	copy(p, unsafe.Slice(*cast[*byte](&addr), len(p)))
	return nil
}

func (ownMemory) Write(addr uint64, p []byte) error {
	copy(unsafe.Slice(*cast[*byte](&addr), len(p)), p)
	return nil
}

//export tv_go_cm_open
func tv_go_cm_open(out *C.int) C.int {
	server, err := startCM()
	fd := -1
	if err == nil {
		fd, err = server.Open()
	}
	if err != nil {
		return cannotOpen("rdma_create_event_channel", err)
	}
	*out = C.int(fd)
	return 0
}

//export tv_go_cm_write
func tv_go_cm_write(fd C.int, command unsafe.Pointer, size C.size_t) C.int {
	switch err := cmServer.Load().Write(int(fd), unsafe.Slice((*byte)(command), size)); {
	case err == nil:
		return 0
	case errors.Is(err, syscall.EAGAIN), errors.Is(err, syscall.EBADF): // withdrawn or closed meanwhile
		return C.int(fault.Errno(err))
	default:
		return errno(processLog(), "rdma_cm", err)
	}
}

//export tv_go_cm_close
func tv_go_cm_close(fd C.int) C.int {
	if err := cmServer.Load().Close(int(fd)); err != nil {
		return C.int(fault.Errno(err))
	}
	return 0
}

// tv_go_describe_devices gives the folder that stands for / in the devices' paths, of which one is wanted now.
//
//export tv_go_describe_devices
func tv_go_describe_devices(wanted, folder *C.char, room C.size_t) C.int {
	const what = "/sys/class/infiniband"
	var err error
	path, known := discovery.Unchanged(C.GoString(wanted))
	if !known {
		var devices []*host.Host
		if devices, err = findDevices(); err != nil {
			return cannotOpen(what, err)
		}
		path, err = discovery.Publish(devices, C.GoString(wanted))
	}
	if err == nil && len(path) >= int(room) {
		err = syscall.ENAMETOOLONG
	}
	if err != nil {
		processLog().Infof("%s is not shown: %v", C.GoString(wanted), err)
		return C.ENOENT
	}
	copy(unsafe.Slice(cast[byte](folder), room), path+"\x00")
	return 0
}
