/* Writes flip memory between zeros and ones while a thread watches. No aligned word may be seen with both. */
#include <pthread.h>

#include "pair.h"

enum { SLOT = 2048, PLACE = 2 * SLOT };

static struct pair p;
static uint32_t offset, size;
static int stop;

#define WATCH(type) \
	for (uint32_t at = (offset + sizeof(type) - 1) & -sizeof(type); at + sizeof(type) <= offset + size; at += sizeof(type)) { \
		type seen = __atomic_load_n((type *)(p.memory + PLACE + at), __ATOMIC_RELAXED); \
		MUST(!seen || seen == (type)-1); \
	}

static void *watch(void *none)
{
	while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) {
		WATCH(uint16_t) WATCH(uint32_t) WATCH(uint64_t)
	}
	return none;
}

int main(void)
{
	static const uint32_t shapes[][2] = { { 0, 2 }, { 0, 4 }, { 4, 4 }, { 2, 6 }, { 0, 12 }, { 3, 18 }, { 61, 70 }, { 5, 1000 } };

	p = connected_pair(3 * SLOT);
	memset(p.memory + SLOT, 0xff, SLOT);
	for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
		pthread_t watcher;

		offset = shapes[i][0], size = shapes[i][1], stop = 0;
		memset(p.memory + PLACE, 0, SLOT);
		MUST(!pthread_create(&watcher, NULL, watch, NULL));
		for (int n = 1; n <= 50 * 1000; n++) {
			struct ibv_sge sge = { (uintptr_t)p.memory + n % 2 * SLOT, size, p.mr->lkey };
			struct ibv_send_wr *bad, wr = {
				.opcode = IBV_WR_RDMA_WRITE, .send_flags = n % 500 ? 0 : IBV_SEND_SIGNALED, .sg_list = &sge, .num_sge = 1,
				.wr.rdma = { (uintptr_t)p.memory + PLACE + offset, p.mr->rkey }
			};

			MUST(!ibv_post_send(p.qp[0], &wr, &bad) && (n % 500 || !next(p.cq).status));
		}
		__atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
		MUST(!pthread_join(watcher, NULL));
	}
	return 0;
}
