/*
 * shortcut CASE: polls and receives that the C front answers by itself must behave like any other.
 * The cases look inside the objects only to be sure that the shortcut is open.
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

static int in_tray(void) { return __atomic_load_n(&((struct tv_qp *)receiver)->tray.counts, __ATOMIC_RELAXED) & 0xffff; }

static bool on_offer(struct ibv_cq *cq) { return __atomic_load_n(&((struct tv_cq *)cq)->turn, __ATOMIC_RELAXED) % 2; }

static void await_offer(struct ibv_cq *cq, struct ibv_cq *other)
{
	while (!on_offer(cq))
		MUST(empty(other));
}

static void offer_arrival(uint64_t id)
{
	MUST(!receive(id, 1));
	deliver(id);
	await_offer(receiver->recv_cq, receiver->send_cq);
}

static void move(enum ibv_qp_state state)
{
	MUST(!ibv_modify_qp(receiver, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
}

static void order_and_depth(void)
{
	int shortcuts = 0;

	set_up(DEPTH);
	for (int i = 0; i < 1000; i++) {
		if (i >= DEPTH) {
			MUST(i % 3 || receive(i, 1) == ENOMEM);
			deliver(i);
			expect(i - DEPTH, i);
		}
		MUST(!receive(i, i % 7 ? 1 : 2));
		shortcuts += in_tray() > 0;
	}
	MUST(shortcuts > 500);
}

static void states(void)
{
	set_up(DEPTH);
	for (int i = 0; i < 5; i++)
		MUST(!receive(i, 1));
	MUST(in_tray() == 4);
	move(IBV_QPS_ERR);
	for (uint64_t i = 0; i < 8; i++) {
		MUST(i < 5 || !receive(i, 1));
		struct ibv_wc wc = next(receiver->recv_cq);
		MUST(wc.wr_id == i && wc.status == IBV_WC_WR_FLUSH_ERR);
	}

	move(IBV_QPS_RESET);
	aim(receiver, address_of(&p, 0));
	MUST(!receive(8, 1) && !receive(9, 1) && in_tray() == 1);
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
	offer_arrival(1);
	MUST(ibv_poll_cq(receiver->recv_cq, 0, wc) == 0 && ibv_poll_cq(receiver->recv_cq, 1, NULL) < 0);
	expect(1, 1);
	MUST(empty(receiver->recv_cq));

	offer_arrival(2);
	MUST(!receive(3, 1));
	deliver(3);
	MUST(ibv_poll_cq(receiver->recv_cq, 3, wc) == 2 && wc[0].wr_id == 2 && wc[1].wr_id == 3);
}

static void extended(void)
{
	set_up(DEPTH);
	time_t before = time(NULL);

	offer_arrival(7);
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
		await_offer(sender->send_cq, sender->recv_cq);
		await_offer(receiver->recv_cq, receiver->send_cq);
		MUST(start_send(0) == ENOMEM && next(sender->send_cq).wr_id == (uint64_t)i);
		expect(i, i);
	}
	offer_arrival(4);
	MUST(!receive(5, 1) && !start_send(5));
	MUST(!ibv_get_async_event(p.context, &event) && event.event_type == IBV_EVENT_CQ_ERR);
}

static void destroyed(void)
{
	set_up(DEPTH);
	offer_arrival(1);
	MUST(!receive(2, 1) && in_tray() && !ibv_destroy_qp(receiver));
	MUST(empty(ibv_cq_ex_to_cq(arrivals)) && !ibv_destroy_cq(ibv_cq_ex_to_cq(arrivals)));
}

static void forked(void)
{
	int status;

	set_up(DEPTH);
	offer_arrival(1);
	if (!fork())
		_exit(receive(2, 1) != EIO || ibv_poll_cq(receiver->recv_cq, 1, &(struct ibv_wc){ 0 }) != -EIO);
	MUST(wait(&status) > 0 && status == 0);
	expect(1, 1);
}

enum { THREADS = 4, MESSAGES = 20000 };
static unsigned posted, arrived, offers;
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
		__atomic_fetch_add(&offers, on_offer(receiver->recv_cq), __ATOMIC_RELAXED);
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
	MUST(offers > 0 && empty(receiver->recv_cq));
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

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(order_and_depth), CASE(states), CASE(short_polls), CASE(extended),
		CASE(slots), CASE(destroyed), CASE(forked), CASE(threads), CASE(racing_posts),
		{ 0 },
	};

	return run_case(cases, argc, argv);
}
