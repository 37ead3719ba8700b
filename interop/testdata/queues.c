/*
 * queues CASE: the queues that the C front shares with the engine. The cases look inside a CQ only
 * to wait for a completion without taking it.
 */
#include <pthread.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../provider/cabi/abi.h"
#include "cases.h"
#include "pair.h"

enum { DEPTH = 40 };

/* Messages go from the first QP to the second. Each has two CQs of its own. */
static struct pair p;
static struct ibv_qp *sender, *receiver;
static struct ibv_cq_ex *arrivals;

static void set_up(int arrivals_size)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = arrivals_size, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };

	p = open_pair(1 << 20);
	MUST((arrivals = ibv_create_cq_ex(p.context, &attr)));
	for (int i = 0; i < 2; i++) {
		struct ibv_qp_init_attr init = {
			.send_cq = ibv_create_cq(p.context, DEPTH, NULL, NULL, 0),
			.recv_cq = i ? ibv_cq_ex_to_cq(arrivals) : ibv_create_cq(p.context, DEPTH, NULL, NULL, 0),
			.qp_type = IBV_QPT_RC,
			.cap = { 1, DEPTH, 2, 2, 64 },
		};
		MUST((p.qp[i] = ibv_create_qp(p.pd, &init)));
	}
	aim(sender = p.qp[0], address_of(&p, 1));
	aim(receiver = p.qp[1], address_of(&p, 0));
}

static uint64_t *word(uint64_t id) { return (uint64_t *)p.memory + id; }

/* Posts a receive into word(id), in one element or two. */
static int receive(uint64_t id, int elements)
{
	uintptr_t at = (uintptr_t)word(id);
	struct ibv_sge list[] = { { at, 8 / elements, p.mr->lkey }, { at + 4, 4, p.mr->lkey } };
	struct ibv_recv_wr *bad, wr = { .wr_id = id, .sg_list = list, .num_sge = elements };

	return ibv_post_recv(receiver, &wr, &bad);
}

static int start_send(uint64_t value)
{
	struct ibv_sge sge = { (uintptr_t)&value, 8, 0 };
	struct ibv_send_wr *bad, wr = {
		.wr_id = value, .opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
		.sg_list = &sge, .num_sge = 1, .imm_data = value,
	};

	return ibv_post_send(sender, &wr, &bad);
}

static void deliver(uint64_t value)
{
	MUST(!start_send(value) && next(sender->send_cq).status == IBV_WC_SUCCESS);
}

static void expect(uint64_t id, uint64_t value)
{
	struct ibv_wc wc = next(receiver->recv_cq);

	MUST(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV && wc.qp_num == receiver->qp_num);
	MUST(wc.wr_id == id && wc.byte_len == 8 && wc.imm_data == value && *word(id) == value);
}

static bool empty(struct ibv_cq *cq) { return ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == 0; }

static bool has_entry(struct ibv_cq *cq)
{
	struct tv_completion_ring *ring = ((struct tv_cq *)cq)->ring;

	return __atomic_load_n(&ring->tail, __ATOMIC_RELAXED) > __atomic_load_n(&ring->head, __ATOMIC_RELAXED) / TV_HEAD_STEP;
}

static void await_entry(struct ibv_cq *cq, struct ibv_cq *other)
{
	while (!has_entry(cq))
		MUST(empty(other));
}

static void leave_arrival(uint64_t id)
{
	MUST(!receive(id, 1));
	deliver(id);
	await_entry(receiver->recv_cq, receiver->send_cq);
}

static void move(enum ibv_qp_state state)
{
	MUST(!ibv_modify_qp(receiver, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
}

static void order_and_depth(void)
{
	set_up(DEPTH);
	for (int i = 0; i < 1000; i++) {
		if (i >= DEPTH) {
			MUST(i % 3 || receive(i, 1) == ENOMEM);
			deliver(i);
			expect(i - DEPTH, i);
		}
		MUST(!receive(i, i % 7 ? 1 : 2));
	}
}

static void states(void)
{
	set_up(DEPTH);
	for (int i = 0; i < 5; i++)
		MUST(!receive(i, 1));
	move(IBV_QPS_ERR);
	for (uint64_t i = 0; i < 8; i++) {
		MUST(i < 5 || !receive(i, 1));
		struct ibv_wc wc = next(receiver->recv_cq);
		MUST(wc.wr_id == i && wc.status == IBV_WC_WR_FLUSH_ERR);
	}

	move(IBV_QPS_RESET);
	aim(receiver, address_of(&p, 0));
	MUST(!receive(8, 1) && !receive(9, 1));
	move(IBV_QPS_RESET);
	MUST(receive(10, 1) == EINVAL);
	aim(receiver, address_of(&p, 0));
	move(IBV_QPS_ERR);
	MUST(empty(receiver->recv_cq));
}

static void short_polls(void)
{
	struct ibv_wc wc[3];

	set_up(DEPTH);
	leave_arrival(1);
	MUST(ibv_poll_cq(receiver->recv_cq, 0, wc) == 0 && ibv_poll_cq(receiver->recv_cq, 1, NULL) < 0);
	expect(1, 1);
	MUST(empty(receiver->recv_cq));

	leave_arrival(2);
	MUST(!receive(3, 1));
	deliver(3);
	MUST(ibv_poll_cq(receiver->recv_cq, 3, wc) == 2 && wc[0].wr_id == 2 && wc[1].wr_id == 3);
}

static void extended(void)
{
	set_up(DEPTH);
	time_t before = time(NULL);

	leave_arrival(7);
	MUST(!ibv_start_poll(arrivals, &(struct ibv_poll_cq_attr){ 0 }) && arrivals->wr_id == 7 && !arrivals->status);
	MUST(ibv_wc_read_imm_data(arrivals) == 7 && (time_t)(ibv_wc_read_completion_ts(arrivals) / 1000000000) >= before - 1);
	MUST(ibv_next_poll(arrivals) == ENOENT);
	ibv_end_poll(arrivals);
}

/* With room for one, a completion must take its slots until it is polled, and no longer. */
static void slots(void)
{
	struct ibv_async_event event;

	set_up(1);
	for (int i = 1; i < 4; i++) {
		MUST(!receive(i, 1) && !start_send(i));
		await_entry(sender->send_cq, sender->recv_cq);
		await_entry(receiver->recv_cq, receiver->send_cq);
		MUST(start_send(0) == ENOMEM && next(sender->send_cq).wr_id == (uint64_t)i);
		expect(i, i);
	}
	leave_arrival(4);
	MUST(!receive(5, 1) && !start_send(5));
	MUST(!ibv_get_async_event(p.context, &event) && event.event_type == IBV_EVENT_CQ_ERR);
}

static void destroyed(void)
{
	set_up(DEPTH);
	leave_arrival(1);
	MUST(!receive(2, 1) && !ibv_destroy_qp(receiver));
	MUST(empty(ibv_cq_ex_to_cq(arrivals)) && !ibv_destroy_cq(ibv_cq_ex_to_cq(arrivals)));
}

static void forked(void)
{
	int status;

	set_up(DEPTH);
	leave_arrival(1);
	if (!fork())
		_exit(receive(2, 1) != EIO || ibv_poll_cq(receiver->recv_cq, 1, &(struct ibv_wc){ 0 }) != -EIO);
	MUST(wait(&status) > 0 && status == 0);
	expect(1, 1);
}

enum { THREADS = 4, MESSAGES = 20000 };
static unsigned posted, arrived;
static char seen_id[MESSAGES], seen_value[MESSAGES];

static void *post_and_poll(void *unused)
{
	unsigned id = __atomic_fetch_add(&posted, 1, __ATOMIC_RELAXED);
	struct ibv_wc wc;

	while (__atomic_load_n(&arrived, __ATOMIC_RELAXED) < MESSAGES) {
		int rc = id < MESSAGES ? receive(id, id % 13 ? 1 : 2) : ENOMEM;

		if (!rc)
			id = __atomic_fetch_add(&posted, 1, __ATOMIC_RELAXED);
		MUST((!rc || rc == ENOMEM) && empty(receiver->send_cq));
		if (ibv_poll_cq(receiver->recv_cq, 1, &wc)) {
			MUST(wc.status == IBV_WC_SUCCESS && *word(wc.wr_id) == wc.imm_data);
			MUST(!seen_id[wc.wr_id]++ && !seen_value[wc.imm_data]++);
			__atomic_fetch_add(&arrived, 1, __ATOMIC_RELAXED);
		}
	}
	return unused;
}

static void threads(void)
{
	pthread_t all[THREADS];

	set_up(MESSAGES);
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_create(&all[i], NULL, post_and_poll, NULL));
	for (int i = 0; i < MESSAGES; i++)
		deliver(i);
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_join(all[i], NULL));
	MUST(empty(receiver->recv_cq));
}

static void *fill_queue(void *tag)
{
	uint64_t id = (uintptr_t)tag;
	int rc;

	while (!(rc = receive(id, 1)))
		id += 2;
	MUST(rc == ENOMEM);
	return (void *)(uintptr_t)id;
}

/* One thread posts even numbers and one odd, until the queue is full. A flush shows what it holds. */
static void racing_posts(void)
{
	enum { ROOM = 16384 };

	p = open_pair(1 << 20);
	struct ibv_cq *cq = ibv_create_cq(p.context, ROOM, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, ROOM, 1, 1, 0 } };

	MUST((receiver = ibv_create_qp(p.pd, &init)));
	for (int round = 0; round < 50; round++) {
		pthread_t other;
		uint64_t due[2] = { 0, 1 };
		void *end[2];

		aim(receiver, address_of(&p, 0));
		MUST(!pthread_create(&other, NULL, fill_queue, (void *)1));
		end[0] = fill_queue(NULL);
		MUST(!pthread_join(other, &end[1]));
		move(IBV_QPS_ERR);
		for (int i = 0; i < ROOM; i++) {
			uint64_t id = next(cq).wr_id;

			MUST(id == due[id % 2]);
			due[id % 2] += 2;
		}
		MUST(empty(cq) && due[0] == (uintptr_t)end[0] && due[1] == (uintptr_t)end[1]);
		move(IBV_QPS_RESET);
	}
}

/* The CQ's ring grows, and loses another QP's entries, with completions in it. */
static void growth(void)
{
	struct ibv_recv_wr *bad, nothing = { 0 };

	set_up(4096);
	struct ibv_qp_init_attr init = { .send_cq = receiver->recv_cq, .recv_cq = receiver->recv_cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	struct ibv_qp *other = ibv_create_qp(p.pd, &init);

	MUST(other && !ibv_modify_qp(other, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	for (int i = 0; i < 1000; i++) {
		MUST(!receive(i, 1) && (i < 5 || !ibv_post_recv(other, &nothing, &bad)));
		deliver(i);
		if (i < 5)
			expect(i, i);
	}
	MUST(!ibv_destroy_qp(other));
	for (int i = 5; i < 1000; i++)
		expect(i, i);
	MUST(empty(receiver->recv_cq));
}

static void add_writes(struct ibv_qp_ex *qp, uint64_t first, int count)
{
	ibv_wr_start(qp);
	for (uint64_t id = first; id < first + count; id++) {
		qp->wr_id = id;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, p.mr->rkey, (uintptr_t)word(id));
		ibv_wr_set_inline_data(qp, &id, sizeof id);
	}
}

/* A batch that is aborted or refused posts nothing, and takes no room. */
static void batches(void)
{
	p = open_pair(1 << 20);
	struct ibv_qp_init_attr_ex init = {
		.send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { 4, 0, 1, 1, 8 }, .pd = p.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	MUST((p.qp[0] = ibv_create_qp_ex(p.context, &init)));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p.qp[0]);

	add_writes(qp, 1000, 1);
	MUST(ibv_wr_complete(qp) == EINVAL);
	aim(p.qp[0], address_of(&p, 1));
	aim(p.qp[1], address_of(&p, 0));
	for (uint64_t id = 1; id < 100;) {
		add_writes(qp, 1000, 3);
		ibv_wr_abort(qp);
		add_writes(qp, 1000, 5);
		MUST(ibv_wr_complete(qp) == ENOMEM);
		add_writes(qp, 1000, 2);
		ibv_wr_set_inline_data(qp, p.memory, 513);
		MUST(ibv_wr_complete(qp) == EINVAL);
		add_writes(qp, id, 4);
		MUST(!ibv_wr_complete(qp));
		for (int i = 0; i < 4; i++, id++)
			MUST(next(p.cq).wr_id == id && *word(id) == id);
	}
	MUST(!*word(1000) && empty(p.cq));
}

static void resized_srq(void)
{
	p = open_pair(1 << 20);
	struct ibv_srq *srq = ibv_create_srq(p.pd, &(struct ibv_srq_init_attr){ .attr = { 2, 1, 0 } });
	struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = ibv_create_cq(p.context, 8, NULL, NULL, 0), .srq = srq,
					 .qp_type = IBV_QPT_RC, .cap.max_send_sge = 1 };
	struct ibv_sge sge = { 0, 8, p.mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	MUST((receiver = p.qp[1] = ibv_create_qp(p.pd, &init)) && receive(0, 1) == EINVAL);
	aim(sender = p.qp[0], address_of(&p, 1));
	aim(receiver, address_of(&p, 0));
	MUST(ibv_post_send(receiver, &(struct ibv_send_wr){ 0 }, &(struct ibv_send_wr *){ 0 }) == ENOMEM);
	for (uint32_t size = 2, done = 0; size < 5000; size *= 3) {
		MUST(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = size }, IBV_SRQ_MAX_WR));
		while (sge.addr = (uintptr_t)word(wr.wr_id), !ibv_post_srq_recv(srq, &wr, &bad))
			wr.wr_id++;
		MUST(wr.wr_id - done == size);
		for (; wr.wr_id - done > size / 2; done++) {
			deliver(done);
			expect(done, done);
		}
	}
}

/* The request before a refused one is posted, and the one after it is not. */
static void refusals(void)
{
	p = connected_pair(1024);
	struct ibv_sge list[3] = { { (uintptr_t)p.memory, 65, p.mr->lkey } };
	struct ibv_send_wr wrong[] = {
		{ .opcode = IBV_WR_TSO }, { .opcode = 1000 }, { .send_flags = IBV_SEND_IP_CSUM }, { .num_sge = -1 }, { .num_sge = 1 },
		{ .sg_list = list, .num_sge = 3 }, { .sg_list = list, .num_sge = 1, .send_flags = IBV_SEND_INLINE },
		{ .opcode = IBV_WR_BIND_MW }, { .opcode = IBV_WR_ATOMIC_WRITE },
	};

	for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
		struct ibv_send_wr *bad, after = { .wr_id = 99, .send_flags = IBV_SEND_SIGNALED }, before = after;

		before.wr_id = i, before.next = &wrong[i], wrong[i].next = &after;
		MUST(ibv_post_send(p.qp[0], &before, &bad) == EINVAL && bad == &wrong[i] && next(p.cq).wr_id == i);
	}
}

static void *keep_resetting(void *stop)
{
	while (!__atomic_load_n((bool *)stop, __ATOMIC_RELAXED))
		MUST(!ibv_modify_qp(receiver, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	return NULL;
}

/* A CQ never looks empty because another QP's completions are being withdrawn from it. */
static void withdrawals(void)
{
	pthread_t thread;
	bool stop = false;
	struct ibv_wc wc;

	p = open_pair(64);
	receiver = p.qp[1];
	MUST(!ibv_modify_qp(p.qp[0], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	MUST(!pthread_create(&thread, NULL, keep_resetting, &stop));
	for (int round = 0; round < 100; round++) {
		for (int i = 0; i < 1000; i++)
			post_receive(p.qp[0]);
		for (int i = 0; i < 1000; i++)
			MUST(ibv_poll_cq(p.cq, 1, &wc) == 1);
	}
	__atomic_store_n(&stop, true, __ATOMIC_RELAXED);
	MUST(!pthread_join(thread, NULL));
}

/* A datagram says what a reply needs, and which IP header it has. */
static void datagram(void)
{
	p = open_pair(1024);
	struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_UD, .cap = { 8, 1, 1, 1, 0 } };
	struct ibv_qp *qp = ibv_create_qp(p.pd, &init);
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 7 };
	struct ibv_ah_attr back, to = { .is_global = 1, .port_num = 1, .grh = { .dgid = address_of(&p, 0).gid, .traffic_class = 0x68 } };
	struct ibv_sge sge = { (uintptr_t)p.memory, 1024, p.mr->lkey };
	struct ibv_recv_wr *bad_recv, recv = { .sg_list = &sge, .num_sge = 1 };

	MUST(qp && !ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	MUST((a.qp_state = IBV_QPS_RTR) && !ibv_modify_qp(qp, &a, IBV_QP_STATE));
	MUST((a.qp_state = IBV_QPS_RTS) && !ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN));
	struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(p.pd, &to), qp->qp_num, 7 } };
	MUST(!ibv_post_recv(qp, &recv, &bad_recv) && !ibv_post_send(qp, &send, &bad));
	struct ibv_wc wc = next(p.cq);
	MUST(wc.status == IBV_WC_SUCCESS && wc.byte_len == 40 && wc.sl == 2 && p.memory[20] == 0x45);
	MUST(!ibv_init_ah_from_wc(p.context, 1, &wc, (struct ibv_grh *)p.memory, &back));
	MUST(!memcmp(&back.grh.dgid, &to.grh.dgid, 16) && back.grh.traffic_class == 0x68 && back.sl == 0);

	/* With no room for the header, three are dropped. An empty one then finds the receive still there. */
	struct ibv_sge byte = { (uintptr_t)p.memory + 512, 1, p.mr->lkey };
	sge.length = 40;
	MUST(!ibv_post_recv(qp, &recv, &bad_recv));
	send.sg_list = &byte;
	for (int i = 0; i < 4; i++) {
		send.num_sge = i < 3;
		MUST(!ibv_post_send(qp, &send, &bad));
	}
	wc = next(p.cq);
	MUST(wc.status == IBV_WC_SUCCESS && wc.byte_len == 40);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(order_and_depth), CASE(states), CASE(short_polls), CASE(extended),
		CASE(slots), CASE(destroyed), CASE(forked), CASE(threads), CASE(racing_posts),
		CASE(growth), CASE(batches), CASE(resized_srq), CASE(refusals), CASE(withdrawals), CASE(datagram),
		{ 0 },
	};

	return run_case(cases, argc, argv);
}
