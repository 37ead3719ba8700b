/*
 * unmap WAY [blocked]: memory leaves a region in that way, and every operation then uses the region, at
 * each end and in three sizes. The process must live, and what is at the addresses now must stay as it is.
 */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pair.h"

enum { SIZE = 1 << 20, FRESH = 0x5a, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static int file, segment;
static void *block;

static char *map(void *at, int flags)
{
	char *p = mmap(at, SIZE, RW, flags, flags & MAP_ANONYMOUS ? -1 : file, 0);

	MUST(p != MAP_FAILED);
	return p;
}

/* Far from where the kernel puts other mappings, so that none falls into a hole that the engine cannot know of. */
#define ASIDE ((void *)(1ul << 37))

static char *anonymous(void) { return map(ASIDE, ANONYMOUS); }
static char *shared(void) { MUST((file = memfd_create("", 0)) >= 0 && !ftruncate(file, SIZE)); return map(ASIDE, MAP_SHARED); }
static char *aligned(void *p) { return (char *)(((uintptr_t)p + 2 * getpagesize()) & -(uintptr_t)getpagesize()); }
static char *large_block(void) { MUST(mallopt(M_MMAP_THRESHOLD, SIZE)); return aligned(block = malloc(2 * SIZE)); }

static char *heap_block(void)
{
	MUST(mallopt(M_MMAP_THRESHOLD, 16 * SIZE) && mallopt(M_TRIM_THRESHOLD, SIZE));
	void *volatile gap = malloc(SIZE / 4); /* for the region's own struct, which would keep the heap from shrinking */
	block = malloc(4 * SIZE);
	free(gap);
	return aligned((char *)block + 2 * SIZE);
}

static char *attached(void)
{
	MUST((segment = shmget(IPC_PRIVATE, SIZE, 0600)) >= 0);
	char *p = shmat(segment, ASIDE, 0);
	MUST(p != (char *)-1 && !shmctl(segment, IPC_RMID, NULL));
	return p;
}

/* Each of these returns whether there is new memory to watch. The engine does not see this mapping made. */
static bool again(char *p) { MUST(syscall(SYS_mmap, p, SIZE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == (long)p); return true; }
static bool unmap(char *p) { MUST(!munmap(p, SIZE)); return again(p); }
static bool unmap_unseen(char *p) { MUST(!syscall(SYS_munmap, p, SIZE)); return false; }
static bool overlay(char *p) { return map(p, ANONYMOUS | MAP_FIXED); }
static bool move(char *p) { MUST(mremap(p, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, anonymous()) != MAP_FAILED); return again(p); }
static bool empty(char *p) { MUST(!madvise(p, SIZE, MADV_DONTNEED)); return true; }
static bool punch(char *p) { MUST(!madvise(p, SIZE, MADV_REMOVE)); return true; }
static bool cut(char *p) { (void)p; MUST(!ftruncate(file, 0)); return false; }
static bool protect(char *p) { MUST(!mprotect(p, SIZE, PROT_NONE)); return false; }
static bool release(char *p) { free(block); return again(p); }
static bool shrink(char *p) { MUST(realloc(block, 1)); return again(p); }
static bool detach(char *p) { MUST(!shmdt(p)); return again(p); }

static const struct way {
	const char *name;
	char *(*make)(void);
	bool (*spoil)(char *);
	bool harmless; /* a write succeeds */
} ways[] = {
	{ "munmap", anonymous, unmap, true },	   { "unseen", anonymous, unmap_unseen, true },
	{ "overlay", anonymous, overlay, false },  { "mremap", anonymous, move, false },
	{ "dontneed", anonymous, empty, true },	   { "munmap_shared", shared, unmap, false },
	{ "remove", shared, punch, true },	   { "truncate", shared, cut, true },
	{ "mprotect", shared, protect, false },	   { "free", large_block, release, true },
	{ "trim", heap_block, release, true },	   { "realloc", large_block, shrink, true },
	{ "shmdt", attached, detach, false },	   { 0 },
};

static void reconnect(struct pair *p)
{
	for (int i = 0; i < 2; i++)
		MUST(!ibv_modify_qp(p->qp[i], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	aim(p->qp[0], address_of(p, 1));
	aim(p->qp[1], address_of(p, 0));
}

/* Returns the requester's status. */
static enum ibv_wc_status request(struct pair *p, enum ibv_wr_opcode opcode, struct ibv_mr *local, struct ibv_mr *remote, uint32_t size)
{
	struct ibv_sge from = { (uintptr_t)local->addr, size, local->lkey }, to = { (uintptr_t)remote->addr, size, remote->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED, .sg_list = &from, .num_sge = 1, .wr.rdma = { to.addr, to.lkey }
	};
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &to, .num_sge = 1 };
	struct ibv_wc wc;

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (__typeof__(wr.wr.atomic)){ to.addr, 1, 0, to.lkey };
	MUST(opcode != IBV_WR_SEND || !ibv_post_recv(p->qp[1], &receive, &bad_receive));
	MUST(!ibv_post_send(p->qp[0], &wr, &bad));
	while ((wc = next(p->cq)).wr_id != 1)
		;
	if (wc.status)
		reconnect(p);
	return wc.status;
}

static void try_everything(const struct way *way)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	static const uint32_t sizes[] = { 8, 5000, SIZE };
	struct pair p = connected_pair(SIZE);
	struct ibv_mr *mr;

	copy_once(&p, 8);
	char *memory = way->make();
	MUST((mr = ibv_reg_mr(p.pd, memory, SIZE, RIGHTS)));
	printf("key %#x\n", mr->rkey);
	bool watch = way->spoil(memory);
	if (watch)
		memset(memory, FRESH, SIZE);
	for (int i = 0; i < 4 * 3 * 2; i++) {
		enum ibv_wr_opcode opcode = opcodes[i % 4];
		uint32_t size = sizes[i / 4 % 3];
		bool local = i >= 12, atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
		bool written = local == (atomic || opcode == IBV_WR_RDMA_READ);
		enum ibv_wc_status refusal = local ? IBV_WC_LOC_PROT_ERR : opcode == IBV_WR_SEND ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR;

		if (!atomic || size == 8)
			MUST(request(&p, opcode, local ? mr : p.mr, local ? p.mr : mr, size) == (written && way->harmless ? 0 : refusal));
		MUST(!memchr(p.memory, FRESH, SIZE));
		MUST(!watch || (memory[0] == FRESH && !memcmp(memory, memory + 1, SIZE - 1)));
	}
	MUST(!ibv_dereg_mr(mr));
	MUST(!watch || ((mr = ibv_reg_mr(p.pd, memory, SIZE, RIGHTS)) && !request(&p, IBV_WR_RDMA_WRITE, p.mr, mr, SIZE) && !memcmp(memory, p.memory, SIZE)));
}

static void lands(struct pair *p, struct ibv_mr *mr, uint32_t size)
{
	memset(p->memory, p->memory[0] + 1, size);
	MUST(!request(p, IBV_WR_RDMA_WRITE, p->mr, mr, size) && !memcmp(mr->addr, p->memory, size));
}

/* What leaves a card's pages where they are must leave a region working. */
static void bystanders(void)
{
	struct pair p = connected_pair(SIZE);
	char *memory = anonymous(), *small = malloc(100);
	struct ibv_mr *mr = ibv_reg_mr(p.pd, memory, SIZE, RIGHTS), *following = ibv_reg_mr(p.pd, memory, SIZE, RIGHTS | IBV_ACCESS_ON_DEMAND);

	MUST(munmap(memory + 1, SIZE) && madvise(memory, SIZE, MADV_REMOVE) && !madvise(memory, SIZE, MADV_WILLNEED));
	if (!fork())
		_exit(munmap(memory, SIZE));
	lands(&p, mr, SIZE);
	MUST(!munmap(memory + SIZE / 2, SIZE / 2));
	lands(&p, mr, SIZE / 2);
	overlay(memory);
	lands(&p, following, SIZE);

	mr = ibv_reg_mr(p.pd, memory = shared(), SIZE, RIGHTS);
	empty(memory);
	lands(&p, mr, SIZE);

	mr = ibv_reg_mr(p.pd, small, 100, RIGHTS);
	free(small);
	MUST(malloc(100) == mr->addr);
	lands(&p, mr, 100);
}

static struct ibv_mr *target;
static int stop;

static void *write_on(void *pair)
{
	struct pair *p = pair;

	for (uint32_t i = 0; !__atomic_load_n(&stop, __ATOMIC_ACQUIRE); i++)
		MUST(!request(p, IBV_WR_RDMA_WRITE, p->mr, target, i % 2 ? SIZE : 64));
	return NULL;
}

/* The memory is replaced in the middle of a stream of writes. */
static void racing(void)
{
	struct pair p = connected_pair(SIZE);
	pthread_t writer;

	memset(p.memory, 1, SIZE);
	for (int round = 0; round < 100; round++) {
		char *memory = anonymous();

		MUST((target = ibv_reg_mr(p.pd, memory, SIZE, RIGHTS)));
		stop = 0;
		MUST(!pthread_create(&writer, NULL, write_on, &p));
		while (!__atomic_load_n(memory + round * 10000, __ATOMIC_RELAXED))
			usleep(10);
		unmap(memory);
		usleep(1000);
		__atomic_store_n(&stop, 1, __ATOMIC_RELEASE);
		MUST(!pthread_join(writer, NULL) && !ibv_dereg_mr(target));
		MUST(!memchr(memory, 1, SIZE) && !munmap(memory, SIZE));
	}
}

int main(int argc, char **argv)
{
	alarm(100);
	setvbuf(stdout, NULL, _IONBF, 0);
	MUST(argc == 2 || argc == 3);
	if (argc == 3) { /* a fault would kill a thread that blocks its signal */
		sigset_t all;

		MUST(!sigfillset(&all) && !sigdelset(&all, SIGALRM) && !pthread_sigmask(SIG_BLOCK, &all, NULL));
	}
	if (!strcmp(argv[1], "bystanders"))
		return bystanders(), 0;
	if (!strcmp(argv[1], "racing"))
		return racing(), 0;
	for (const struct way *way = ways; way->name; way++)
		if (!strcmp(argv[1], way->name))
			return try_everything(way), 0;
	return 2;
}
