/* inspected CASE: a correct program for the tools that look for bugs, and the same with one bug. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

enum { LARGE = 1 << 18 };

static volatile sig_atomic_t ticks;
static volatile int sink;

static void tick(int number)
{
	ticks += number == SIGALRM;
}

/* Receives into memory that nothing has written, and looks at all of it. */
static void receive_afresh(struct pair *p, size_t size)
{
	char *fresh = malloc(size);
	struct ibv_mr *mr = ibv_reg_mr(p->pd, fresh, size, RIGHTS);
	struct ibv_sge sge = { (uintptr_t)fresh, size, mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	MUST(!ibv_post_recv(p->qp[1], &wr, &bad) && !post(p, IBV_WR_SEND, size, 0, 0));
	for (int i = 0; i < 2; i++) {
		struct ibv_wc wc = next(p->cq);
		MUST(wc.status == IBV_WC_SUCCESS && !wc.wr_id && (wc.opcode == IBV_WC_SEND || wc.byte_len == size));
	}
	MUST(!memcmp(fresh, p->memory, size) && !ibv_dereg_mr(mr));
	free(fresh);
}

static void *traffic(void *unused)
{
	struct pair p = connected_pair(2 * LARGE);

	for (size_t size = 1; size <= LARGE; size *= 4) {
		copy_once(&p, size);
		receive_afresh(&p, size);
	}
	MUST(!ibv_destroy_qp(p.qp[0]) && !ibv_destroy_qp(p.qp[1]) && !ibv_dereg_mr(p.mr) && !ibv_destroy_cq(p.cq));
	MUST(!ibv_destroy_comp_channel(p.channel) && !ibv_dealloc_pd(p.pd) && !ibv_close_device(p.context));
	free(p.memory);
	return unused;
}

static void correct(void)
{
	pthread_t thread;

	signal(SIGALRM, tick);
	traffic(NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 5000 }, { 0, 5000 } }, NULL);
	MUST(!pthread_create(&thread, NULL, traffic, NULL));
	while (ticks < 10)
		traffic(NULL);
	MUST(!pthread_join(thread, NULL));
	alarm(0);
	puts("traffic is done");
	fflush(stdout);
}

static void overflow(void)
{
	char *volatile block = malloc(8);

	correct();
	sink = block[8];
	free(block);
}

static void uninitialised(void)
{
	char *volatile block = malloc(8);

	correct();
	if (block[1] == 7)
		puts("seven");
	free(block);
}

static void *lose(void *unused)
{
	void *volatile block = malloc(4321);

	block = NULL;
	return block ?: unused;
}

static void leak(void)
{
	pthread_t thread;

	correct();
	MUST(!pthread_create(&thread, NULL, lose, NULL) && !pthread_join(thread, NULL));
}

static void wild(void)
{
	int *volatile nowhere = (int *)64;

	correct();
	sink = *nowhere;
}

#ifdef OWN_OPTIONS
const char *__asan_default_options(void)
{
	return "exitcode=77";
}
#endif

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(correct), CASE(overflow), CASE(uninitialised), CASE(leak), CASE(wild), { 0 },
	};

	return run_case(cases, argc, argv);
}
