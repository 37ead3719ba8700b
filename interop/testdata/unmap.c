/*
 * unmap WAY [blocked]: memory leaves a region in that way, and every operation then uses the region, at
 * each end and in three sizes. The process must live, and what is at the addresses now must stay as it is.
 * Built with BY_NUMBER, it maps through syscall.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pair.h"

enum { SIZE = 1 << 20, FRESH = 0x5a, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

#ifdef BY_NUMBER
#define mmap(at, size, rights, flags, fd, offset) (void *)syscall(SYS_mmap, at, (size_t)(size), rights, flags, fd, (off_t)(offset))
#define munmap(at, size) syscall(SYS_munmap, at, (size_t)(size))
#define mremap(at, size, new_size, ...) (void *)syscall(SYS_mremap, at, (size_t)(size), (size_t)(new_size), __VA_ARGS__)
#define madvise(at, size, advice) syscall(SYS_madvise, at, (size_t)(size), advice)
#define shmat(...) (void *)syscall(SYS_shmat, __VA_ARGS__)
#define shmdt(at) syscall(SYS_shmdt, at)
#define brk(end) (syscall(SYS_brk, end) != (long)(end))
#endif

/* A system call that no wrapper sees. The last two arguments are those of an anonymous mapping. */
static long unseen(long number, void *at, long size, long rights, long flags)
{
#ifdef __x86_64__
	register long r10 __asm__("r10") = flags, r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;

	__asm__ volatile("syscall" : "+a"(number) : "D"(at), "S"(size), "d"(rights), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
	return number;
#else
	register long x0 __asm__("x0") = (long)at, x1 __asm__("x1") = size, x2 __asm__("x2") = rights, x3 __asm__("x3") = flags;
	register long x4 __asm__("x4") = -1, x5 __asm__("x5") = 0, x8 __asm__("x8") = number;

	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8) : "memory");
	return x0;
#endif
}

static int file;
static void *block;

static char *map(void *at, int flags)
{
	char *p = mmap(at, SIZE, RW, flags, flags & MAP_ANONYMOUS ? -1 : file, 0);

	MUST(p != MAP_FAILED);
	return p;
}

/* Far from where the kernel puts other mappings, so that none falls into a hole that the engine cannot know of. */
#define ASIDE ((char *)(1ul << 37))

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

/* The heap is left room enough not to grow past it. */
static char *above_heap(void)
{
	MUST(mallopt(M_TRIM_THRESHOLD, 16 * SIZE));
	free(block = malloc(SIZE / 10));
	return aligned(sbrk(2 * SIZE));
}

static char *huge_block(void) { return aligned(memset(block = malloc(64 * SIZE), 1, 64 * SIZE)); }

static char *attach(void *at, int flags)
{
	int segment = shmget(IPC_PRIVATE, SIZE, 0600);
	char *p = shmat(segment, at, flags);

	MUST(segment >= 0 && !shmctl(segment, IPC_RMID, NULL) && p != (char *)-1);
	return p;
}

static char *attached(void) { return attach(ASIDE, 0); }

/* The region starts in the second of the segment's mappings. */
static char *attached_in_pieces(void)
{
	int segment = shmget(IPC_PRIVATE, 2 * SIZE, 0600);
	char *p = block = shmat(segment, ASIDE, 0);

	MUST(segment >= 0 && !shmctl(segment, IPC_RMID, NULL) && p != (char *)-1 && !mprotect(p, SIZE, PROT_READ));
	return p + SIZE;
}

/* Each of these returns whether there is new memory to watch. The engine does not see this mapping made. */
static bool again(char *p) { MUST(unseen(SYS_mmap, p, SIZE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE) == (long)p); return true; }
static bool unmap(char *p) { MUST(!munmap(p, SIZE)); return again(p); }
static bool unmap_unseen(char *p) { MUST(!unseen(SYS_munmap, p, SIZE, 0, 0)); return false; }
static bool refill(char *p) { unmap_unseen(p); MUST(map(p, ANONYMOUS) == p); return true; }
static bool refill_by_shmat(char *p) { unmap_unseen(p); return attach(p, 0); }
static bool overlay(char *p) { return map(p, ANONYMOUS | MAP_FIXED); }
static bool overlay_by_shmat(char *p) { return attach(p + 1, SHM_REMAP | SHM_RND); }
static bool overlay_by_mremap(char *p) { MUST(mremap(anonymous(), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, p) == p); return true; }
static bool move(char *p) { MUST(mremap(p, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, anonymous()) != MAP_FAILED); return again(p); }
static bool empty(char *p) { MUST(!madvise(p, SIZE, MADV_DONTNEED)); return true; }
static bool empty_with_hole(char *p) { MUST(madvise(p - SIZE, 2 * SIZE, MADV_DONTNEED)); return true; }
static bool punch(char *p) { MUST(!madvise(p, SIZE, MADV_REMOVE)); return true; }
static bool cut(char *p) { (void)p; MUST(!ftruncate(file, 0)); return false; }
static bool protect(char *p) { MUST(!mprotect(p, SIZE, PROT_NONE)); return false; }
static bool release(char *p) { free(block); return again(p); }
static bool shrink(char *p) { MUST(realloc(block, 1)); return again(p); }
static bool lower(char *p) { char *end = sbrk(0); MUST(!brk(p) && unseen(SYS_brk, end, 0, 0, 0) == (long)end && !brk(end)); return true; }
static bool detach(char *p) { MUST(!shmdt(block ?: p)); return again(p); }

static bool refill_by_growth(char *p)
{
	char *before = map(p - SIZE, ANONYMOUS | MAP_FIXED_NOREPLACE);

	unmap_unseen(p);
	MUST(mremap(before, SIZE, 2 * SIZE, 0, NULL) == before);
	return true;
}

/* tcmalloc keeps a free block until it is asked. The test sets jemalloc and mimalloc to return one at once. */
static bool purge(char *p)
{
	void (*ask)(void) = dlsym(RTLD_DEFAULT, "MallocExtension_ReleaseFreeMemory");

	(void)p;
	free(block);
	if (ask)
		ask();
	return false;
}

static const struct way {
	const char *name;
	char *(*make)(void);
	bool (*spoil)(char *);
	bool harmless; /* a write succeeds */
} ways[] = {
	{ "munmap", anonymous, unmap, true },
	{ "munmap_shared", shared, unmap, false },
	{ "unseen", anonymous, unmap_unseen, true },
	{ "unseen_then_mmap", anonymous, refill, true },
	{ "unseen_then_mremap", anonymous, refill_by_growth, true },
	{ "unseen_then_shmat", anonymous, refill_by_shmat, true },
	{ "overlay", anonymous, overlay, true },
	{ "overlay_shared", shared, overlay, false },
	{ "overlay_by_mremap", anonymous, overlay_by_mremap, true },
	{ "overlay_by_shmat", anonymous, overlay_by_shmat, true },
	{ "mremap", anonymous, move, false },
	{ "dontneed", anonymous, empty, true },
	{ "dontneed_with_hole", anonymous, empty_with_hole, true },
	{ "remove", shared, punch, true },
	{ "shmdt", attached, detach, false },
	{ "shmdt_in_pieces", attached_in_pieces, detach, false },
	{ "brk", above_heap, lower, true },
	{ "truncate", shared, cut, true },
	{ "mprotect", shared, protect, false },
	{ "free", large_block, release, true },
	{ "trim", heap_block, release, true },
	{ "realloc", large_block, shrink, true },
	{ "purge", huge_block, purge, true },
	{ 0 },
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

/* Each of these calls fails, and leaves the memory as it was. */
static void fail_everything(char *p)
{
	const size_t too_long = (size_t)1 << 62;
	int segment = shmget(IPC_PRIVATE, SIZE, 0600);

	MUST(munmap(p, too_long));
	MUST(mmap(p, SIZE, RW, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
	MUST(mremap(p, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, p + SIZE / 2) == MAP_FAILED);
	MUST(mremap(p, SIZE, SIZE / 2, MREMAP_FIXED, p + 2 * SIZE) == MAP_FAILED);
	MUST(mremap(p, SIZE, SIZE / 2, 1 << 30, NULL) == MAP_FAILED);
	MUST(madvise(p, SIZE, MADV_REMOVE) && errno == EINVAL);
	MUST(shmat(segment, p + 1, SHM_REMAP) == (void *)-1 && !shmctl(segment, IPC_RMID, NULL));
	MUST(shmdt(p) && errno == EINVAL);
}

static struct ibv_mr *region(struct pair *p, char *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(p->pd, memory, size, RIGHTS);

	MUST(mr);
	return mr;
}

static void misses(struct pair *p, struct ibv_mr *mr)
{
	memset(p->memory, 1, 64);
	MUST(!request(p, IBV_WR_RDMA_WRITE, p->mr, mr, 64) && !*(char *)mr->addr);
}

/* A call that fails half way takes what it has reached, and no more. */
static void halfway(void)
{
	struct pair p = connected_pair(SIZE);
	const size_t page = getpagesize();
	char *memory = anonymous();
	struct ibv_mr *first = region(&p, memory, page), *locked = region(&p, memory + page, page), *last = region(&p, memory + 2 * page, page);

	MUST(!syscall(SYS_mlock, locked->addr, page) && madvise(memory, SIZE, MADV_DONTNEED));
	misses(&p, first);
	lands(&p, locked, page);
	lands(&p, last, page);

	/* Some kernels unmap the destination before they find that there is no source. */
	MUST(mremap(memory + 2 * SIZE, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, last->addr) == MAP_FAILED);
	bool hole = unseen(SYS_mmap, last->addr, page, RW, ANONYMOUS | MAP_FIXED_NOREPLACE) == (long)last->addr;
	hole ? misses(&p, last) : lands(&p, last, page);

	/* Most unmap the old pages before they find that a socket cannot be mapped so. */
	int socket_fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(socket_fd >= 0 && mmap(locked->addr, page, RW, MAP_SHARED | MAP_FIXED, socket_fd, 0) == MAP_FAILED);
	hole = unseen(SYS_mmap, locked->addr, page, RW, ANONYMOUS | MAP_FIXED_NOREPLACE) == (long)locked->addr;
	hole ? misses(&p, locked) : lands(&p, locked, page);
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
		(round % 2 ? unmap : overlay)(memory);
		usleep(1000);
		__atomic_store_n(&stop, 1, __ATOMIC_RELEASE);
		MUST(!pthread_join(writer, NULL) && !ibv_dereg_mr(target));
		MUST(!memchr(memory, 1, SIZE) && !munmap(memory, SIZE));
	}
}

static void *fail_on(void *memory)
{
	while (!__atomic_load_n(&stop, __ATOMIC_ACQUIRE))
		fail_everything(memory);
	return NULL;
}

/* No request is lost or refused while two threads' calls keep failing. */
static void failing(void)
{
	struct pair p = connected_pair(SIZE);
	uint64_t *memory = (uint64_t *)anonymous();
	pthread_t threads[2];

	target = region(&p, (char *)memory, SIZE);
	fail_everything(target->addr);
	for (int i = 0; i < 2; i++)
		MUST(!pthread_create(&threads[i], NULL, fail_on, memory));
	for (int round = 0; round < 300; round++) {
		lands(&p, target, round % 8 ? 64 : SIZE);
		uint64_t before = *memory;
		MUST(!request(&p, IBV_WR_ATOMIC_FETCH_AND_ADD, p.mr, target, 8) && *memory == before + 1);
		MUST(!request(&p, IBV_WR_RDMA_WRITE, target, p.mr, 5000) && !memcmp(p.memory, memory, 5000));
	}
	__atomic_store_n(&stop, 1, __ATOMIC_RELEASE);
	MUST(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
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
	if (!strcmp(argv[1], "failing"))
		return failing(), 0;
	if (!strcmp(argv[1], "halfway"))
		return halfway(), 0;
	for (const struct way *way = ways; way->name; way++)
		if (!strcmp(argv[1], way->name))
			return try_everything(way), 0;
	return 2;
}
