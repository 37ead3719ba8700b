/* As much of CUDA's driver API as the tests use. With NVIDIA's own header, each line here is checked against that. */
#include <stddef.h>

#ifdef WITH_CUDA_H
#include <cuda.h>
#define CONSTANT(name, value) _Static_assert(name == value, #name)
#else
#define CONSTANT(name, value) enum { name = value }
typedef unsigned CUresult, CUpointer_attribute, CUstreamCaptureMode;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUgraph_st *CUgraph;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct {
	unsigned type;
	int id;
} CUmemLocation;
typedef struct {
	unsigned type, requestedHandleTypes;
	CUmemLocation location;
	void *unused[2];
} CUmemAllocationProp;
typedef struct {
	CUmemLocation location;
	unsigned flags;
} CUmemAccessDesc;
#endif

_Static_assert(sizeof(CUmemAllocationProp) == 32 && offsetof(CUmemAllocationProp, location) == 8 && sizeof(CUmemAccessDesc) == 12, "layouts");

CONSTANT(CUDA_ERROR_INVALID_VALUE, 1);
CONSTANT(CUDA_ERROR_NOT_INITIALIZED, 3);
CONSTANT(CUDA_ERROR_INVALID_CONTEXT, 201);
CONSTANT(CUDA_ERROR_NOT_FOUND, 500);
CONSTANT(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709);
CONSTANT(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712);
CONSTANT(CUDA_ERROR_LAUNCH_FAILED, 719);
CONSTANT(CUDA_ERROR_NOT_SUPPORTED, 801);
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900);
CONSTANT(CU_POINTER_ATTRIBUTE_CONTEXT, 1);
CONSTANT(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2);
CONSTANT(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6);
CONSTANT(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7);
CONSTANT(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8);
CONSTANT(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9);
CONSTANT(CU_POINTER_ATTRIBUTE_MAPPED, 13);
CONSTANT(CU_MEMORYTYPE_DEVICE, 2);
CONSTANT(CU_STREAM_NON_BLOCKING, 1);
CONSTANT(CU_STREAM_CAPTURE_MODE_GLOBAL, 0);
CONSTANT(CU_STREAM_CAPTURE_MODE_RELAXED, 2);
CONSTANT(CU_CTX_SYNC_MEMOPS, 0x80);
CONSTANT(CU_MEM_ATTACH_GLOBAL, 1);
CONSTANT(CU_MEM_ALLOCATION_TYPE_PINNED, 1);
CONSTANT(CU_MEM_LOCATION_TYPE_DEVICE, 1);
CONSTANT(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3);

CUresult cuInit(unsigned flags);
CUresult cuGetErrorName(CUresult error, const char **name);
CUresult cuDeviceGetCount(int *count);
CUresult cuDeviceGet(CUdevice *device, int ordinal);
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device);
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device);
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device);
CUresult cuCtxDestroy_v2(CUcontext context);
CUresult cuCtxGetCurrent(CUcontext *context);
CUresult cuCtxPushCurrent_v2(CUcontext context);
CUresult cuCtxPopCurrent_v2(CUcontext *context);
CUresult cuCtxGetId(CUcontext context, unsigned long long *id);
CUresult cuCtxGetFlags(unsigned *flags);
CUresult cuCtxSetFlags(unsigned flags);
CUresult cuCtxSynchronize(void);
CUresult cuMemAlloc_v2(CUdeviceptr *at, size_t size);
CUresult cuMemAllocManaged(CUdeviceptr *at, size_t size, unsigned flags);
CUresult cuMemFree_v2(CUdeviceptr at);
CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags);
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind, unsigned long long flags);
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags);
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t count);
CUresult cuMemUnmap(CUdeviceptr at, size_t size);
CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr at);
CUresult cuMemHostRegister_v2(void *memory, size_t size, unsigned flags);
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr at);
CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr at);
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size);
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size);
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream);
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream);
CUresult cuStreamCreate(CUstream *stream, unsigned flags);
CUresult cuStreamSynchronize(CUstream stream);
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode);
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph);
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode);
CUresult cuModuleLoadData(CUmodule *module, const void *image);
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name);
CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared, CUstream stream,
			void **parameters, void **extra);
