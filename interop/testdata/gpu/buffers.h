/* Registered buffers of each kind of memory, and requests between them. */
#include <stdbool.h>
#include <stdint.h>

#include "../pair.h"
#include "driver.h"

#define CU(call) \
	do { \
		CUresult result = call; \
		if (result) { \
			fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, result); \
			exit(1); \
		} \
	} while (0)

enum kind { HOST, DEVICE, VIRTUAL, MANAGED, KINDS };
enum { MAPPING = 2 << 20 };

struct buffer {
	enum kind kind;
	CUdeviceptr at;
	struct ibv_mr *mr;
};

static struct pair pair;
static int gpu;

/* Makes a GPU's primary context current, as the runtime API does. */
static inline void use_gpu(int ordinal)
{
	CUdevice device;
	CUcontext context;

	CU(cuInit(0));
	CU(cuDeviceGet(&device, gpu = ordinal));
	CU(cuDevicePrimaryCtxRetain(&context, device));
	CU(cuCtxPushCurrent_v2(context));
}

static inline void map_at(CUdeviceptr at)
{
	CUmemAllocationProp kind = { .type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu } };
	CUmemAccessDesc access = { kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	CUmemGenericAllocationHandle handle;

	CU(cuMemCreate(&handle, MAPPING, &kind, 0));
	CU(cuMemMap(at, MAPPING, 0, handle, 0));
	CU(cuMemSetAccess(at, MAPPING, &access, 1));
}

/* Size is a multiple of MAPPING. The virtual memory API's has many mappings, as PyTorch's expandable segments do. */
static inline struct buffer make(enum kind kind, size_t size)
{
	struct buffer b = { .kind = kind };

	if (kind == HOST) {
		MUST((b.at = (uintptr_t)calloc(1, size)));
	} else if (kind == DEVICE) {
		CU(cuMemAlloc_v2(&b.at, size));
	} else if (kind == MANAGED) {
		CU(cuMemAllocManaged(&b.at, size, CU_MEM_ATTACH_GLOBAL));
	} else {
		CU(cuMemAddressReserve(&b.at, size, 0, 0, 0));
		for (size_t at = 0; at < size; at += MAPPING)
			map_at(b.at + at);
	}
	MUST((b.mr = ibv_reg_mr(pair.pd, (void *)b.at, size, RIGHTS)));
	return b;
}

/* Returns the part of a buffer from an offset on. */
static inline struct buffer from(struct buffer b, size_t offset)
{
	b.at += offset;
	return b;
}

static inline void put(struct buffer b, const void *bytes, size_t size)
{
	if (b.kind == HOST)
		memcpy((void *)b.at, bytes, size);
	else
		CU(cuMemcpyHtoD_v2(b.at, bytes, size));
}

static inline void get(struct buffer b, void *bytes, size_t size)
{
	if (b.kind == HOST)
		memcpy(bytes, (void *)b.at, size);
	else
		CU(cuMemcpyDtoH_v2(bytes, b.at, size));
}

static inline uint64_t word_of(struct buffer b)
{
	uint64_t word;

	get(b, &word, sizeof word);
	return word;
}

static inline struct ibv_sge element(struct buffer b, size_t size)
{
	return (struct ibv_sge){ b.at, size, b.mr->lkey };
}

/* Posts a request. A send first gets its receive, on the pair's second QP. An atomic adds 1. */
static inline void request(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct buffer local, struct buffer remote, size_t size)
{
	struct ibv_sge sge = element(local, size), into = element(remote, size);
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &into, .num_sge = 1 };
	struct ibv_send_wr *bad, wr = {
		.opcode = opcode, .send_flags = IBV_SEND_SIGNALED, .sg_list = &sge, .num_sge = 1, .wr.rdma = { remote.at, remote.mr->rkey }
	};

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic.rkey = remote.mr->rkey, wr.wr.atomic.compare_add = 1;
	MUST(opcode != IBV_WR_SEND || !ibv_post_recv(pair.qp[1], &receive, &bad_receive));
	MUST(!ibv_post_send(qp, &wr, &bad));
}

static inline void succeed(int count)
{
	while (count--)
		MUST(next(pair.cq).status == IBV_WC_SUCCESS);
}
