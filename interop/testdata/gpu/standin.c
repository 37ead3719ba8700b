/*
 * A libcuda.so.1 for machines with no GPU, and harsher than the real one. The CPU faults on all of its memory,
 * managed too. A copy on a stream reads and writes nothing until the stream is waited for, and then takes its time.
 * A freed address is the next to be given out. What the real driver leaves undefined aborts. Only the calls that name
 * their own context, or ask about a pointer, work without a current one.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

enum { DEVICES = 2, MOST = 256 };

struct CUctx_st {
	unsigned long long id; /* 0 once destroyed */
	unsigned flags;
	int device;
	bool primary;
	CUresult error;
	CUdeviceptr flag, data, seen; /* of the kernel that is spinning, if flag is not 0 */
};

struct copy {
	struct copy *next;
	CUdeviceptr at;
	char *host;
	size_t size;
	bool store;
};

struct CUstream_st {
	CUcontext context;
	unsigned long long context_id;
	unsigned flags;
	struct copy *first;
};

static struct allocation {
	CUdeviceptr at;
	size_t size;
	char *bytes; /* NULL once freed */
	unsigned long long id;
	CUcontext context; /* NULL for the virtual memory API */
	int device;
	bool managed, sync;
} allocations[MOST];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pid_t owner;
static unsigned long long last_id;
static struct CUctx_st primaries[DEVICES];
static struct CUstream_st unlanded; /* the program's own copies, without SYNC_MEMOPS */
static bool capturing, capture_spoiled;
static CUcontext pinned_by;
static __thread CUcontext stack[8];
static __thread int depth;
static __thread CUstreamCaptureMode mode;

static void misuse(const char *what)
{
	fprintf(stderr, "the stand-in driver: %s\n", what);
	abort();
}

static void unlock(int *unused)
{
	(void)unused;
	pthread_mutex_unlock(&mutex);
}

#define ENTER() \
	if (owner != getpid()) \
		return CUDA_ERROR_NOT_INITIALIZED; \
	int locked __attribute__((cleanup(unlock))) = pthread_mutex_lock(&mutex)
#define CURRENT() \
	ENTER(); \
	CUcontext current = depth ? stack[depth - 1] : NULL; \
	if (!current || !current->id || current->error) \
		return !current ? CUDA_ERROR_INVALID_CONTEXT : current->error ?: CUDA_ERROR_CONTEXT_IS_DESTROYED
#define UNSAFE_IN_CAPTURE() \
	if (capturing && mode != CU_STREAM_CAPTURE_MODE_RELAXED) \
		return capture_spoiled = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

static void pause_for(unsigned microseconds)
{
	pthread_mutex_unlock(&mutex);
	usleep(microseconds);
	pthread_mutex_lock(&mutex);
}

static struct allocation *find(CUdeviceptr at, size_t size)
{
	for (struct allocation *a = allocations; a < allocations + MOST; a++)
		if (a->bytes && at - a->at < a->size && size <= a->size - (at - a->at))
			return a;
	return NULL;
}

static uint64_t *word(CUdeviceptr at)
{
	struct allocation *a = find(at, 8);

	return (uint64_t *)(a->bytes + (at - a->at));
}

/* The bytes land from last to first, and a spinning kernel looks in between. */
static CUresult move(CUdeviceptr at, char *host, size_t size, bool store)
{
	for (size_t n; size; size -= n) {
		struct allocation *a = find(at + size - 1, 1);

		if (!a)
			return CUDA_ERROR_INVALID_VALUE;
		n = at + size - (at > a->at ? at : a->at);
		n = n > 8 && n == size && store ? 8 : n;
		char *far = a->bytes + (at + size - n - a->at), *near = host + size - n;
		memcpy(store ? far : near, store ? near : far, n);
		CUcontext c = a->context;
		if (c && c->flag && *word(c->flag))
			*word(c->seen) = *word(c->data), c->flag = 0;
	}
	return 0;
}

static CUresult enqueue(CUstream stream, CUdeviceptr at, const void *host, size_t size, bool store)
{
	struct copy **end = &stream->first;

	while (*end)
		end = &(*end)->next;
	*end = malloc(sizeof **end);
	**end = (struct copy){ NULL, at, (char *)host, size, store };
	return 0;
}

static CUresult drain(CUstream stream)
{
	CUresult result = 0;

	for (struct copy *c; (c = stream->first); free(c)) {
		result = result ?: move(c->at, c->host, c->size, c->store);
		if (stream == &unlanded)
			free(c->host);
		stream->first = c->next;
	}
	return result;
}

static void await_kernel(CUcontext context)
{
	while (context->flag)
		pause_for(100);
}

CUresult cuInit(unsigned flags)
{
	owner = owner ?: getpid();
	return flags || owner != getpid() ? CUDA_ERROR_NOT_INITIALIZED : 0;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
	*name = error == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : NULL;
	return *name ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
	return *count = DEVICES, 0;
}

/* A device's handle need not be its ordinal. */
CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	return *device = 100 + ordinal, 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER();
	*context = &primaries[device - 100];
	if (!(*context)->id)
		**context = (struct CUctx_st){ .id = ++last_id, .device = device - 100, .primary = true };
	return 0;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
	ENTER();
	*(stack[depth++] = *context = malloc(sizeof **context)) = (struct CUctx_st){ .id = ++last_id, .flags = flags, .device = device - 100 };
	return 0;
}

static void release(struct allocation *a)
{
	drain(&unlanded);
	free(a->bytes);
	a->bytes = NULL;
}

static CUresult destroy(CUcontext context)
{
	for (struct allocation *a = allocations; a < allocations + MOST; a++)
		if (a->context == context)
			release(a);
	pinned_by = pinned_by == context ? NULL : pinned_by;
	return context->id = 0;
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
	ENTER();
	depth -= depth && stack[depth - 1] == context;
	return destroy(context);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	ENTER();
	return destroy(&primaries[device - 100]);
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
	return *context = depth ? stack[depth - 1] : NULL, 0;
}

static void check_handle(CUcontext context)
{
	if (!context->id && !context->primary)
		misuse("a destroyed context was used");
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
	ENTER();
	check_handle(context);
	return stack[depth++] = context, 0;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
	return depth ? *context = stack[--depth], 0 : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
	ENTER();
	check_handle(context);
	return (*id = context->id) ? 0 : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
	CURRENT();
	return *flags = current->flags, 0;
}

CUresult cuCtxSetFlags(unsigned flags)
{
	CURRENT();
	drain(&unlanded);
	return current->flags = flags, 0;
}

CUresult cuCtxSynchronize(void)
{
	CURRENT();
	await_kernel(current);
	return drain(&unlanded);
}

CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags)
{
	*at = (CUdeviceptr)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return alignment || hint || flags ? CUDA_ERROR_INVALID_VALUE : 0;
}

static CUresult allocate(CUdeviceptr *at, size_t size, CUcontext context, int device, bool managed)
{
	struct allocation *a = allocations;

	while (a->bytes || (a->at && (a->size != size || !context != !a->context)))
		if (++a == allocations + MOST)
			misuse("too many allocations");
	if (context && !(*at = a->at))
		cuMemAddressReserve(at, size, 0, 0, 0);
	*a = (struct allocation){ *at, size, memset(malloc(size), 0xCC, size), ++last_id, context, device, managed, false };
	return 0;
}

CUresult cuMemAlloc_v2(CUdeviceptr *at, size_t size)
{
	CURRENT();
	return allocate(at, size, current, current->device, false);
}

CUresult cuMemAllocManaged(CUdeviceptr *at, size_t size, unsigned flags)
{
	CURRENT();
	return allocate(at, size, current, current->device, flags == CU_MEM_ATTACH_GLOBAL);
}

CUresult cuMemFree_v2(CUdeviceptr at)
{
	CURRENT();
	return release(find(at, 1)), 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind, unsigned long long flags)
{
	*handle = kind->location.id;
	return size % (2 << 20) || flags ? CUDA_ERROR_INVALID_VALUE : 0;
}

CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	ENTER();
	return offset || flags ? CUDA_ERROR_INVALID_VALUE : allocate(&at, size, NULL, handle, false);
}

CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count)
{
	return at && size && access && count ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemUnmap(CUdeviceptr at, size_t size)
{
	ENTER();
	return release(find(at, size)), 0;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr at)
{
	CURRENT();
	struct allocation *a = find(at, 1);
	return a ? *base = a->at, *size = a->size, 0 : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemHostRegister_v2(void *memory, size_t size, unsigned flags)
{
	CURRENT();
	UNSAFE_IN_CAPTURE();
	await_kernel(current);
	if (pinned_by)
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	printf("pinned %zu bytes\n", size);
	return pinned_by = current, !memory || flags != 1 ? CUDA_ERROR_INVALID_VALUE : 0;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr at)
{
	ENTER();
	struct allocation *a = find(at, 1) ?: &(struct allocation){ 0 };
	for (unsigned i = 0; i < count; i++)
		switch ((int)names[i]) {
		case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)values[i] = a->context; break;
		case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)values[i] = a->bytes ? CU_MEMORYTYPE_DEVICE : 0; break;
		case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)values[i] = a->id; break;
		case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)values[i] = a->managed; break;
		case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)values[i] = a->bytes ? a->device : -2; break;
		case CU_POINTER_ATTRIBUTE_MAPPED: *(bool *)values[i] = a->bytes; break;
		default: return CUDA_ERROR_INVALID_VALUE;
		}
	return 0;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr at)
{
	CURRENT();
	struct allocation *a = find(at, 1);
	if (!a || !a->context || name != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
		return CUDA_ERROR_NOT_SUPPORTED;
	return a->sync = *(const unsigned *)value, drain(&unlanded);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
	CURRENT();
	await_kernel(current);
	enqueue(&unlanded, to, memcpy(malloc(size), from, size), size, true);
	return find(to, 1)->sync || current->flags & CU_CTX_SYNC_MEMOPS ? drain(&unlanded) : 0;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
	CURRENT();
	await_kernel(current);
	return drain(&unlanded) ?: move(from, to, size, false);
}

static void check_stream(CUstream stream, CUcontext current)
{
	if (!stream || stream->context != current || stream->context_id != current->id)
		misuse("a stream is the default one, or is not of the current context");
}

static CUresult start(CUstream stream, CUdeviceptr at, const void *host, size_t size, bool store)
{
	CURRENT();
	check_stream(stream, current);
	struct allocation *a = find(at, size);
	return a && a->device == current->device ? enqueue(stream, at, host, size, store) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
	return start(stream, to, from, size, true);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
	return start(stream, from, to, size, false);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
	CURRENT();
	*(*stream = malloc(sizeof **stream)) = (struct CUstream_st){ current, current->id, flags, NULL };
	return 0;
}

CUresult cuStreamSynchronize(CUstream stream)
{
	CURRENT();
	UNSAFE_IN_CAPTURE();
	check_stream(stream, current);
	if (stream->flags != CU_STREAM_NON_BLOCKING)
		await_kernel(current);
	pause_for(atoi(getenv("COPY_MICROSECONDS") ?: "100"));
	if (drain(stream))
		misuse("memory was freed under a copy");
	return 0;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode how)
{
	CURRENT();
	check_stream(stream, current);
	return capturing = how == CU_STREAM_CAPTURE_MODE_GLOBAL, 0;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	CURRENT();
	check_stream(stream, current);
	return capturing = false, *graph = NULL, capture_spoiled ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : 0;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other)
{
	CUstreamCaptureMode old = mode;

	return mode = *other, *other = old, 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	return *module = (CUmodule)image, 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
	return (*function = (CUfunction)strstr((char *)module, name)) ? 0 : CUDA_ERROR_NOT_FOUND;
}

/* It knows the two kernels of gpu.c by their names. */
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared,
			CUstream stream, void **parameters, void **extra)
{
	CURRENT();
	if (x * y * z * bx * by * bz != 1 || shared || stream || extra)
		return CUDA_ERROR_INVALID_VALUE;
	drain(&unlanded);
	if (strncmp((char *)function, "spin", 4))
		current->error = CUDA_ERROR_LAUNCH_FAILED;
	else
		current->flag = *(CUdeviceptr *)parameters[0], current->data = *(CUdeviceptr *)parameters[1], current->seen = *(CUdeviceptr *)parameters[2];
	return 0;
}
