// Package cuda makes a GPU's memory something that can be registered. It uses the driver API of the
// libcuda.so.1 that the program has loaded, so nothing is linked, and a program without one is left alone.
package cuda

/*
#cgo CFLAGS: -D_GNU_SOURCE -Wall -Werror
#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Ends the walk at once if no library has been loaded since the last, and otherwise at the driver.
static int visit(struct dl_phdr_info *library, size_t size, void *loads)
{
	unsigned long long *seen = loads;

	if (library->dlpi_adds == seen[0])
		return -1;
	seen[1] = library->dlpi_adds;
	return !!strstr(library->dlpi_name, "libcuda.so");
}

static void *find_driver(unsigned long long *loads)
{
	unsigned long long seen[] = { *loads, *loads };
	int found = dl_iterate_phdr(visit, seen);

	*loads = seen[1];
	return found > 0 ? dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

// Each of the driver's functions here takes up to four integers or pointers.
static int call(void *function, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d)
{
	return ((int (*)(uintptr_t, uintptr_t, uintptr_t, uintptr_t))function)(a, b, c, d);
}
*/
import "C"

import (
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
)

// The values are those of cuda.h.
const (
	attributeContext    = 1  // CU_POINTER_ATTRIBUTE_CONTEXT
	attributeMemoryType = 2  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
	attributeSyncMemops = 6  // CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
	attributeBufferID   = 7  // CU_POINTER_ATTRIBUTE_BUFFER_ID
	attributeIsManaged  = 8  // CU_POINTER_ATTRIBUTE_IS_MANAGED
	attributeOrdinal    = 9  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
	attributeMapped     = 13 // CU_POINTER_ATTRIBUTE_MAPPED

	memoryTypeDevice  = 2    // CU_MEMORYTYPE_DEVICE
	streamNonBlocking = 1    // CU_STREAM_NON_BLOCKING
	captureRelaxed    = 2    // CU_STREAM_CAPTURE_MODE_RELAXED
	registerPortable  = 1    // CU_MEMHOSTREGISTER_PORTABLE
	contextMapHost    = 8    // CU_CTX_MAP_HOST
	contextSyncMemops = 0x80 // CU_CTX_SYNC_MEMOPS
)

// function is one of the driver's.
type function struct {
	name string
	at   unsafe.Pointer // nil if the driver is too old to have it
}

var functions []*function

func declare(name string) *function {
	functions = append(functions, &function{name: name})
	return functions[len(functions)-1]
}

var (
	getErrorName         = declare("cuGetErrorName")
	pointerGetAttributes = declare("cuPointerGetAttributes")
	pointerSetAttribute  = declare("cuPointerSetAttribute")
	memGetAddressRange   = declare("cuMemGetAddressRange_v2")
	deviceGet            = declare("cuDeviceGet")
	primaryCtxRetain     = declare("cuDevicePrimaryCtxRetain")
	ctxPushCurrent       = declare("cuCtxPushCurrent_v2")
	ctxPopCurrent        = declare("cuCtxPopCurrent_v2")
	ctxGetID             = declare("cuCtxGetId")
	ctxGetFlags          = declare("cuCtxGetFlags")
	ctxSetFlags          = declare("cuCtxSetFlags")
	exchangeCaptureMode  = declare("cuThreadExchangeStreamCaptureMode")
	streamCreate         = declare("cuStreamCreate")
	streamSynchronize    = declare("cuStreamSynchronize")
	memHostRegister      = declare("cuMemHostRegister_v2")
	memcpyHtoDAsync      = declare("cuMemcpyHtoDAsync_v2")
	memcpyDtoHAsync      = declare("cuMemcpyDtoHAsync_v2")
)

var driver struct {
	sync.Mutex
	library unsafe.Pointer
	loads   C.ulonglong // the libraries that the process had ever loaded, at the last look
}

// loaded reports whether the program has the driver, which then stays.
func loaded() bool {
	driver.Lock()
	library, loads := driver.library, driver.loads
	driver.Unlock()
	if library != nil {
		return true
	}
	// The loader has a lock of its own, which a caller inside a constructor holds already.
	library = C.find_driver(&loads)
	var found []unsafe.Pointer
	for i := 0; library != nil && i < len(functions); i++ {
		name := C.CString(functions[i].name)
		found = append(found, C.dlsym(library, name))
		C.free(unsafe.Pointer(name))
	}
	driver.Lock()
	defer driver.Unlock()
	if driver.library == nil {
		for i, at := range found {
			functions[i].at = at
		}
		driver.library, driver.loads = library, loads
	}
	return driver.library != nil
}

//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	if f.at == nil {
		return fault.New(syscall.EOPNOTSUPP, "the CUDA driver lacks %s; GPU memory needs that of CUDA 12.1 or later", f.name)
	}
	var a [4]C.uintptr_t
	for i, arg := range args {
		a[i] = C.uintptr_t(arg)
	}
	result := C.call(f.at, a[0], a[1], a[2], a[3])
	if result == 0 {
		return nil
	}
	name, text := fmt.Sprint("error ", result), new(*C.char)
	if f != getErrorName && getErrorName.call(uintptr(result), uintptr(unsafe.Pointer(text))) == nil {
		name = C.GoString(*text)
	}
	return fault.New(syscall.EIO, "CUDA's %s gave %s", f.name, name)
}

// get calls a function whose first parameter is its result.
func (f *function) get(argument uintptr) (uintptr, error) {
	result := new(uintptr)
	err := f.call(uintptr(unsafe.Pointer(result)), argument)
	return *result, err
}

// attributes is what the driver knows of an address. They are zero for one that is not its own.
// The narrower ones fill the start of their words, which on amd64 and arm64 is the low end.
type attributes struct{ context, memoryType, bufferID, managed, ordinal, mapped uintptr }

// describe needs no current context.
func describe(addr uintptr) (attributes, error) {
	query := new(struct {
		attributes
		names  [6]uint32
		places [6]*uintptr
	})
	query.names = [...]uint32{attributeContext, attributeMemoryType, attributeBufferID, attributeIsManaged, attributeOrdinal, attributeMapped}
	query.places = [...]*uintptr{&query.context, &query.memoryType, &query.bufferID, &query.managed, &query.ordinal, &query.mapped}
	err := pointerGetAttributes.call(uintptr(len(query.names)), uintptr(unsafe.Pointer(&query.names)), uintptr(unsafe.Pointer(&query.places)), addr)
	return query.attributes, err
}

// within calls f with a context current. It leaves the thread's own as it was, and disturbs no capture of a graph.
func within(context uintptr, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	mode := new(uint32(captureRelaxed))
	exchange := func() error { return exchangeCaptureMode.call(uintptr(unsafe.Pointer(mode))) }
	if err := exchange(); err != nil {
		return err
	}
	defer exchange() //nolint:errcheck // it has just worked
	if err := ctxPushCurrent.call(context); err != nil {
		return err
	}
	defer ctxPopCurrent.get(0) //nolint:errcheck // likewise
	return f()
}

// contextID returns what tells a context from any earlier one with the same handle.
func contextID(context uintptr) (uintptr, error) {
	id := new(uintptr)
	err := ctxGetID.call(context, uintptr(unsafe.Pointer(id)))
	return *id, err
}

// allocationEnd returns where the allocation ends that has an address, or for the virtual memory API its mapping.
func allocationEnd(addr uintptr) (uintptr, error) {
	base, size := new(uintptr), new(uintptr)
	err := memGetAddressRange.call(uintptr(unsafe.Pointer(base)), uintptr(unsafe.Pointer(size)), addr)
	return *base + *size, err
}

// syncMemops keeps the program's own cudaMemcpy to an allocation from returning before its data has landed.
func syncMemops(addr uintptr) error {
	if pointerSetAttribute.call(uintptr(unsafe.Pointer(new(uint32(1)))), attributeSyncMemops, addr) == nil {
		return nil
	}
	flags, err := ctxGetFlags.get(0) // the virtual memory API has that only for a whole context
	if err != nil || flags&contextSyncMemops != 0 {
		return err
	}
	return ctxSetFlags.call(flags&^contextMapHost | contextSyncMemops)
}

// startCopy starts one on a stream. The caller keeps p until that has finished.
func startCopy(stream, addr uintptr, p []byte, store bool) error {
	if store {
		return memcpyHtoDAsync.call(addr, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), stream)
	}
	return memcpyDtoHAsync.call(uintptr(unsafe.Pointer(&p[0])), addr, uintptr(len(p)), stream)
}

// mapStaging returns memory for pin. It is not the driver's own, which would vanish with a context.
func mapStaging(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fault.New(syscall.ENOMEM, "no room for the %d bytes of TCPVERBS_GPU_STAGING: %v", size, err)
	}
	return memory, unix.Madvise(memory, unix.MADV_DONTFORK)
}

// pin pins memory for every context, for as long as the current one lasts.
func pin(memory []byte) error {
	return memHostRegister.call(uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)), registerPortable)
}
