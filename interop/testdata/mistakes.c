/* Makes the mistake that its argument names. Those that hang do so until they are killed. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

static void poll_for_ever(struct ibv_cq *cq)
{
	for (struct ibv_wc wc;; usleep(1000))
		ibv_poll_cq(cq, 1, &wc);
}

static void unsignalled(void)
{
	struct pair p = connected_pair(8);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_RDMA_WRITE };

	while (!ibv_post_send(p.qp[0], &wr, &bad))
		;
	MUST(ibv_post_send(p.qp[0], &wr, &bad) == ENOMEM);
	poll_for_ever(p.cq);
}

static void no_receive(void)
{
	struct pair p = connected_pair(8);

	MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
	poll_for_ever(p.cq);
}

static void unarmed(void)
{
	struct pair p = connected_pair(8);
	struct ibv_cq *cq;
	void *context;

	MUST(!ibv_req_notify_cq(p.cq, 0));
	for (;;) {
		MUST(!post(&p, IBV_WR_RDMA_WRITE, 0, 0, 0) && !ibv_get_cq_event(p.channel, &cq, &context));
		next(cq);
	}
}

static void overrun(void)
{
	struct pair p = connected_pair(8);

	MUST(!ibv_resize_cq(p.cq, 1) && !post(&p, IBV_WR_RDMA_WRITE, 0, 0, 0) && !post(&p, IBV_WR_RDMA_WRITE, 0, 0, 0));
	pause();
}

static void wrong_peer(void)
{
	struct pair p = open_pair(8);

	aim(p.qp[0], address_of(&p, 1));
	aim(p.qp[1], address_of(&p, 1));
	MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
	poll_for_ever(p.cq);
}

static void in_use(void)
{
	MUST(ibv_destroy_cq(open_pair(8).cq) == EBUSY);
}

static void refused(uint64_t offset, uint32_t key_change)
{
	struct pair p = connected_pair(8);

	MUST(!post(&p, IBV_WR_RDMA_WRITE, 8, (uintptr_t)p.memory + offset, p.mr->rkey ^ key_change));
	MUST(next(p.cq).status == IBV_WC_REM_ACCESS_ERR);
}

static void bad_key(void)
{
	refused(0, 1);
}

static void bad_range(void)
{
	refused(1, 0);
}

static void changed_buffer(void)
{
	struct pair p = connected_pair(16);

	MUST(!post(&p, IBV_WR_SEND, 0, 0, 0)); /* it holds the next one back */
	MUST(!post(&p, IBV_WR_RDMA_WRITE, 8, (uintptr_t)p.memory + 8, p.mr->rkey));
	p.memory[0]++;
	post_receive(p.qp[1]);
	for (int i = 0; i < 3; i++)
		MUST(next(p.cq).status == IBV_WC_SUCCESS);
}

static void unfenced(void)
{
	struct pair p = connected_pair(32);
	uint64_t remote = (uintptr_t)p.memory + 16;
	struct ibv_sge sges[] = { { (uintptr_t)p.memory, 8, p.mr->lkey }, { (uintptr_t)p.memory + 8, 8, p.mr->lkey } };
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED, .sg_list = sges + 1, .num_sge = 1, .wr.rdma = { remote, p.mr->rkey } };
	struct ibv_send_wr *bad, read = { .next = &write, .opcode = IBV_WR_RDMA_READ, .sg_list = sges, .num_sge = 1, .wr.rdma = { remote, p.mr->rkey } };

	MUST(!ibv_post_send(p.qp[0], &read, &bad) && next(p.cq).status == IBV_WC_SUCCESS);
}

static void remapped(void)
{
	struct pair p = connected_pair(8);
	char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(p.pd, page, 4096, RIGHTS);

	MUST(mr && !munmap(page, 4096) && mmap(page, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
	MUST(!post(&p, IBV_WR_RDMA_WRITE, 8, (uintptr_t)page, mr->rkey));
	next(p.cq);
}

static void memlock(void)
{
	enum { LIMIT = 32 << 10 };
	struct pair p = open_pair(8);

	MUST(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ LIMIT, LIMIT }));
	MUST(ibv_reg_mr(p.pd, calloc(1, LIMIT), LIMIT, RIGHTS) || errno == ENOMEM);
}

static void long_mtu(void)
{
	struct pair p = open_pair(8);
	struct ibv_port_attr port;

	MUST(!ibv_query_port(p.context, 1, &port));
	printf("active_mtu %d\n", 128 << port.active_mtu);
}

static void crash(void)
{
	struct pair p = connected_pair(64);

	memset(p.memory, 'Z', 32);
	printf("key %08x\n", p.mr->rkey);
	fflush(stdout);
	MUST(!post(&p, IBV_WR_RDMA_WRITE, 32, (uintptr_t)p.memory + 32, p.mr->rkey));
	next(p.cq);
	raise(SIGKILL);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(unsignalled), CASE(no_receive), CASE(unarmed), CASE(overrun), CASE(wrong_peer), CASE(in_use), CASE(bad_key), CASE(bad_range),
		CASE(changed_buffer), CASE(unfenced), CASE(remapped), CASE(memlock), CASE(long_mtu), CASE(crash), { 0 },
	};

	return run_case(cases, argc, argv);
}
