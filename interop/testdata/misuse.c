/*
 * Programs for "tcpverbs check". Those of the first half have a bug that works by luck on an unchecked device, and a
 * comment that starts with a rule's name marks the line that its report names. Those of the second half are right.
 */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

enum { SIZE = 1 << 20, SLOT = 256, SIGNALED = IBV_SEND_SIGNALED };

static struct pair p;
static struct end {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
} a, b;
static volatile char sink;

static char *slot(int i)
{
	return p.memory + i * SLOT;
}

static struct end new_end(enum ibv_qp_type type, int entries, struct ibv_srq *srq)
{
	struct end e = { .cq = ibv_create_cq(p.context, entries, NULL, p.channel, 0) };
	struct ibv_qp_init_attr init = { .send_cq = e.cq, .recv_cq = e.cq, .srq = srq, .qp_type = type, .cap = { 64, 64, 1, 1, 64 } };

	MUST(e.cq && (e.qp = ibv_create_qp(p.pd, &init)));
	return e;
}

static void join(struct end *x, struct end *y)
{
	struct address to = address_of(&p, 0);

	to.qpn = y->qp->qp_num, aim(x->qp, to);
	to.qpn = x->qp->qp_num, aim(y->qp, to);
}

static void connect_ends(struct end *x, struct end *y)
{
	*x = new_end(IBV_QPT_RC, 128, NULL), *y = new_end(IBV_QPT_RC, 128, NULL);
	join(x, y);
}

/* These are macros so that each post has the line of its case. */
#define POST_IN(region, end, op, flags, local, length, remote) \
	({ \
		struct ibv_sge sge_ = { (uintptr_t)(local), length, (region)->lkey }; \
		struct ibv_send_wr *bad_, wr_ = { .opcode = op, .send_flags = flags, .sg_list = &sge_, .num_sge = 1, .wr.rdma = { (uintptr_t)(remote), p.mr->rkey } }; \
		if (op == IBV_WR_ATOMIC_FETCH_AND_ADD) \
			wr_.wr.atomic.compare_add = 1, wr_.wr.atomic.rkey = p.mr->rkey; \
		MUST(!ibv_post_send((end).qp, &wr_, &bad_)); \
	})
#define RECV_IN(region, end, local, length) \
	({ \
		struct ibv_sge sge_ = { (uintptr_t)(local), length, (region)->lkey }; \
		struct ibv_recv_wr *bad_, wr_ = { .sg_list = &sge_, .num_sge = 1 }; \
		MUST(!ibv_post_recv((end).qp, &wr_, &bad_)); \
	})
#define RECV(end, local, length) RECV_IN(p.mr, end, local, length)
#define SEND(end, flags, local, length) POST_IN(p.mr, end, IBV_WR_SEND, flags, local, length, 0)
#define WRITE(end, flags, local, length, remote) POST_IN(p.mr, end, IBV_WR_RDMA_WRITE, flags, local, length, remote)
#define READ(end, flags, local, length, remote) POST_IN(p.mr, end, IBV_WR_RDMA_READ, flags, local, length, remote)

static struct ibv_wc done(struct end e)
{
	struct ibv_wc wc = next(e.cq);

	MUST(wc.status == IBV_WC_SUCCESS);
	return wc;
}

static struct ibv_mr *registered(void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(p.pd, memory, size, RIGHTS);

	MUST(mr);
	return mr;
}

static void await_event(void)
{
	struct ibv_cq *cq;
	void *context;

	MUST(!ibv_get_cq_event(p.channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
}

static void ready(struct end e)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	MUST(!ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(e.qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

static struct ibv_send_wr datagram(void)
{
	a = new_end(IBV_QPT_UD, 8, NULL), b = new_end(IBV_QPT_UD, 8, NULL);
	ready(a), ready(b);
	struct ibv_ah_attr to = { .is_global = 1, .port_num = 1, .grh.dgid = address_of(&p, 0).gid };
	return (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .send_flags = SIGNALED, .wr.ud = { ibv_create_ah(p.pd, &to), b.qp->qp_num } };
}

static void changed_send(void)
{
	RECV(b, slot(1), SLOT);
	SEND(a, SIGNALED, slot(0), SLOT); /* send-buffer changed_send */
	slot(0)[100]++;
	done(a), done(b);
}

static void changed_late_in_a_long_run(void)
{
	for (int i = 0; i < 3000; i++) {
		WRITE(a, SIGNALED, slot(0), SLOT, slot(1)); /* send-buffer changed_late_in_a_long_run */
		slot(0)[0] += i % 500 == 499;
		done(a);
	}
}

static void changed_after_a_sleep(void)
{
	RECV(b, slot(1), SLOT);
	SEND(a, SIGNALED, slot(0), SLOT); /* send-buffer changed_after_a_sleep */
	usleep(300000);
	slot(0)[0]++;
	done(a), done(b);
}

static void deregistered_after_a_sleep(void)
{
	struct ibv_mr *mr = registered(slot(0), SLOT);

	POST_IN(mr, a, IBV_WR_RDMA_WRITE, SIGNALED, slot(0), SLOT, slot(1));
	usleep(300000);
	ibv_dereg_mr(mr); /* deregistered deregistered_after_a_sleep */
	done(a);
}

static void changed_in_a_batch(void)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = { 4, 0, 1, 1, 0 }, .pd = p.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	MUST((a.qp = ibv_create_qp_ex(p.context, &init)));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	b = new_end(IBV_QPT_RC, 8, NULL);
	join(&a, &b);
	ibv_wr_start(qp);
	qp->wr_flags = SIGNALED;
	ibv_wr_rdma_write(qp, p.mr->rkey, (uintptr_t)slot(1));
	ibv_wr_set_sge(qp, p.mr->lkey, (uintptr_t)slot(0), SLOT);
	MUST(!ibv_wr_complete(qp)); /* send-buffer changed_in_a_batch */
	slot(0)[0]++;
	done(a);
}

static void freed_send(void)
{
	char *block = calloc(1, 4096);
	struct ibv_mr *mr = registered(block, 4096);

	POST_IN(mr, a, IBV_WR_RDMA_WRITE, SIGNALED, block + 1000, SLOT, slot(1)); /* send-buffer freed_send */
	free(block);
	done(a);
}

static void changed_receive(void)
{
	RECV(b, slot(1), SLOT); /* receive-buffer changed_receive */
	slot(1)[100]++;
	SEND(a, SIGNALED, slot(0), SLOT);
	done(a), done(b);
}

static void changed_shared_receive(void)
{
	struct ibv_srq *srq = ibv_create_srq(p.pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
	struct ibv_recv_wr *bad, wr = { .sg_list = &(struct ibv_sge){ (uintptr_t)slot(1), SLOT, p.mr->lkey }, .num_sge = 1 };

	a = new_end(IBV_QPT_RC, 8, NULL), b = new_end(IBV_QPT_RC, 8, srq);
	join(&a, &b);
	MUST(!ibv_post_srq_recv(srq, &wr, &bad)); /* receive-buffer changed_shared_receive */
	slot(1)[100]++;
	SEND(a, SIGNALED, slot(0), SLOT);
	done(a), done(b);
}

static void watched_cleared_receive(void)
{
	RECV(b, slot(1), SLOT);
	memset(slot(1), 0, SLOT + sink); /* receive-buffer watched_cleared_receive */
	SEND(a, SIGNALED, slot(0), SLOT);
	done(a), done(b);
}

static void watched_reposted_before_use(void)
{
	RECV(b, slot(1), SLOT);
	for (int i = 0; i < 3; i++) {
		SEND(a, SIGNALED, slot(0), SLOT);
		done(a), done(b);
		RECV(b, slot(1), SLOT); /* receive-buffer watched_reposted_before_use */
		sink = slot(1)[0];
	}
}

static void watched_send_taken_for_receive(void)
{
	RECV(b, slot(1), SLOT); /* receive-buffer watched_send_taken_for_receive */
	SEND(a, SIGNALED, slot(0), SLOT);
	done(a);
	sink = slot(1)[0];
	done(b);
}

static void watched_early_result(void)
{
	READ(a, SIGNALED, slot(0), SLOT, slot(1)); /* read-buffer watched_early_result */
	sink = !memcmp(slot(0), slot(1), SLOT + sink);
	done(a);
}

static void watched_result_after_a_sleep(void)
{
	READ(a, SIGNALED, slot(0), SLOT, slot(1)); /* read-buffer watched_result_after_a_sleep */
	usleep(300000);
	sink = slot(0)[0];
	done(a);
}

static void watched_early_atomic(void)
{
	POST_IN(p.mr, a, IBV_WR_ATOMIC_FETCH_AND_ADD, SIGNALED, slot(0), 8, slot(1)); /* read-buffer watched_early_atomic */
	sink = slot(0)[0];
	done(a);
}

static void changed_result(void)
{
	READ(a, SIGNALED, slot(0), SLOT, slot(1)); /* read-buffer changed_result */
	slot(0)[100]++;
	done(a);
}

static void overlapping_receives(void)
{
	RECV(b, slot(1), SLOT + 1);
	RECV(b, slot(2), SLOT + 1); /* overlap overlapping_receives */
}

static void overlapping_writes(void)
{
	struct end c, d;

	connect_ends(&c, &d);
	slot(1)[0] = 1;
	WRITE(a, SIGNALED, slot(0), SLOT, slot(2));
	WRITE(c, SIGNALED, slot(1), SLOT, slot(2)); /* overlap overlapping_writes */
	done(a), done(c);
}

static void sent_from_another_qps_read(void)
{
	struct end c, d;

	connect_ends(&c, &d);
	READ(a, SIGNALED, slot(0), SLOT, slot(1));
	WRITE(c, SIGNALED | IBV_SEND_FENCE, slot(0), SLOT, slot(2)); /* overlap sent_from_another_qps_read */
	done(a), done(c);
}

static void unfenced_forward(void)
{
	READ(a, 0, slot(0), SLOT, slot(1));
	WRITE(a, SIGNALED, slot(0), SLOT, slot(2)); /* fence unfenced_forward */
	done(a);
}

static void unfenced_overwrite(void)
{
	READ(a, 0, slot(0), SLOT, slot(1));
	WRITE(a, SIGNALED, slot(2), 8, slot(1) + 8); /* fence unfenced_overwrite */
	done(a);
}

static void deregistered_send(void)
{
	struct ibv_mr *mr = registered(slot(0), SLOT);

	POST_IN(mr, a, IBV_WR_RDMA_WRITE, SIGNALED, slot(0), SLOT, slot(1));
	ibv_dereg_mr(mr); /* deregistered deregistered_send */
	next(a.cq);
}

static void deregistered_receive(void)
{
	struct ibv_mr *mr = registered(slot(0), SLOT);

	RECV_IN(mr, b, slot(0), SLOT); /* deregistered deregistered_receive */
	ibv_dereg_mr(mr);
}

static void deregistered_target(void)
{
	struct ibv_mr *own = p.mr;

	p.mr = registered(slot(1), SLOT);
	POST_IN(own, a, IBV_WR_RDMA_WRITE, SIGNALED, slot(0), SLOT, slot(1));
	ibv_dereg_mr(p.mr); /* deregistered deregistered_target */
	next(a.cq);
}

static void unmapped_receive(void)
{
	char *pages = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	RECV_IN(registered(pages, SIZE), b, pages, SLOT); /* unmapped unmapped_receive */
	munmap(pages, SIZE);
	SEND(a, SIGNALED, slot(0), SLOT);
	done(a), done(b);
}

static void cq_before_qp(void)
{
	ibv_destroy_cq(a.cq); /* destroy-order cq_before_qp */
}

static void device_before_region(void)
{
	ibv_close_device(p.context);
	ibv_dereg_mr(p.mr); /* destroy-order device_before_region */
	sink = 0;
}

static void handle_before_completion(void)
{
	struct ibv_send_wr *bad, wr = datagram();

	MUST(ibv_create_ah(p.pd, &(struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh.dgid = address_of(&p, 0).gid }));
	RECV(b, slot(1), SLOT);
	MUST(!ibv_post_send(a.qp, &wr, &bad));
	ibv_destroy_ah(wr.wr.ud.ah); /* destroy-order handle_before_completion */
	done(a), done(b);
}

static void *acknowledge_late(void *cq)
{
	sleep(4);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void unacknowledged_event(void)
{
	struct ibv_cq *cq;
	pthread_t thread;
	void *context;

	MUST(!ibv_req_notify_cq(a.cq, 0));
	WRITE(a, SIGNALED, slot(0), SLOT, slot(1));
	MUST(!ibv_get_cq_event(p.channel, &cq, &context) && !pthread_create(&thread, NULL, acknowledge_late, cq));
	done(a);
	MUST(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(cq)); /* destroy-order unacknowledged_event */
}

static void exit_before_completion(void)
{
	WRITE(a, SIGNALED, slot(0), SLOT, slot(1)); /* unfinished exit_before_completion */
}

static void destroyed_before_completion(void)
{
	WRITE(a, SIGNALED, slot(0), SLOT, slot(1)); /* unfinished destroyed_before_completion */
	ibv_destroy_qp(a.qp);
}

static void unseen_error(void)
{
	struct ibv_async_event event;

	WRITE(a, 0, slot(0), SLOT, p.memory + SIZE); /* unseen-error unseen_error */
	MUST(!ibv_get_async_event(p.context, &event));
	for (struct ibv_qp_attr attr = { 0 }; attr.qp_state != IBV_QPS_ERR;)
		MUST(!ibv_query_qp(a.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
}

static void datagram_before_receive(void)
{
	struct ibv_send_wr *bad, wr = datagram();

	MUST(!ibv_post_send(a.qp, &wr, &bad)); /* no-receive datagram_before_receive */
	RECV(b, slot(1), SLOT);
	done(a);
}

static void small_cq(void)
{
	a = new_end(IBV_QPT_RC, 2, NULL), b = new_end(IBV_QPT_RC, 2, NULL);
	join(&a, &b);
	for (int i = 0; i < 3; i++)
		WRITE(a, SIGNALED, slot(0), SLOT, slot(1)); /* cq-overrun small_cq */
	done(a);
}

static void never_signalled(void)
{
	for (int i = 0; i < 65; i++)
		WRITE(a, 0, slot(0), SLOT, slot(1)); /* unsignalled never_signalled */
}

static void armed_late(void)
{
	WRITE(a, SIGNALED, slot(0), 8, slot(1));
	usleep(100000);
	MUST(!ibv_req_notify_cq(a.cq, 0)); /* missed-event armed_late */
	await_event();
	done(a);
}

static void no_grh(void)
{
	sink = !ibv_create_ah(p.pd, &(struct ibv_ah_attr){ .port_num = 1, .dlid = 1 }); /* strict no_grh */
}

/* These count on what no card promises, and fail by themselves. */

static void assumes_qps_keep_order(void)
{
	struct end c, d;

	connect_ends(&c, &d);
	for (int i = 1; i < 10; i++) {
		memset(slot(0), i, SLOT);
		RECV(d, slot(2), 0);
		WRITE(a, SIGNALED, slot(0), SLOT, slot(1));
		SEND(c, SIGNALED, slot(3), 0);
		done(d);
		MUST(slot(1)[SLOT - 1] == i);
		done(a), done(c);
	}
}

static void assumes_body_lands_in_order(void)
{
	for (int i = 1; i < 10; i++) {
		memset(slot(0), i, SLOT);
		WRITE(a, SIGNALED, slot(0), SLOT, slot(1));
		while (*(volatile char *)slot(1) != i)
			;
		MUST(!memcmp(slot(0), slot(1), SLOT - 8));
		done(a);
	}
}

static void assumes_polls_are_full(void)
{
	struct ibv_wc wcs[8];

	for (int round = 0; round < 16; round++) {
		for (int i = 0; i < 8; i++) {
			RECV(b, slot(1 + i), 8);
			SEND(a, i == 7 ? SIGNALED : 0, slot(0), 8);
		}
		done(a);
		MUST(ibv_poll_cq(b.cq, 8, wcs) == 8);
	}
}

static void assumes_failures_have_opcodes(void)
{
	RECV(b, slot(1), SLOT);
	MUST(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	MUST(next(b.cq).opcode & IBV_WC_RECV);
}

static void assumes_sends_have_lengths(void)
{
	WRITE(a, SIGNALED, slot(0), SLOT, slot(1));
	MUST(done(a).byte_len == SLOT);
}

/* The rest are right. */

static void right_reading_a_send_buffer(void)
{
	WRITE(a, SIGNALED, slot(0), SLOT, slot(1));
	sink = slot(0)[0];
	done(a);
}

static void right_reusing_inline_data(void)
{
	for (int i = 1; i <= 32; i++) {
		slot(0)[0] = i;
		WRITE(a, IBV_SEND_INLINE | (i == 32 ? SIGNALED : 0), slot(0), 1, slot(1) + i);
	}
	done(a);
	for (int i = 1; i <= 32; i++)
		MUST(slot(1)[i] == i);
}

static void right_reusing_what_was_answered(void)
{
	for (int i = 1; i < 50; i++) {
		memset(slot(0), i, SLOT);
		RECV(a, slot(1), SLOT), RECV(b, slot(2), SLOT);
		SEND(a, 0, slot(0), SLOT);
		done(b);
		memcpy(slot(3), slot(2), SLOT);
		SEND(b, 0, slot(3), SLOT);
		done(a);
		MUST(slot(1)[0] == i);
	}
}

static void right_reusing_what_was_received(void)
{
	RECV(b, slot(1), SLOT);
	SEND(a, SIGNALED, slot(0), SLOT);
	done(b);
	slot(0)[0]++;
	done(a);
}

static void right_with_one_buffer_for_both_ways(void)
{
	for (int i = 1; i < 50; i++) {
		memset(slot(0), i, SLOT);
		RECV(a, slot(0), SLOT), RECV(b, slot(1), SLOT);
		SEND(a, 0, slot(0), SLOT);
		done(b);
		slot(1)[0]++;
		SEND(b, SIGNALED, slot(1), SLOT);
		done(a), done(b);
		MUST(slot(0)[0] == i + 1);
	}
}

static void right_as_benchmarks_do(void)
{
	for (int i = 0; i < 16; i++) {
		RECV(b, slot(1), SLOT);
		SEND(a, SIGNALED, slot(0), SLOT);
		READ(a, SIGNALED, slot(2), SLOT, slot(3));
		WRITE(a, SIGNALED, slot(4), SLOT, slot(5));
	}
	for (int i = 0; i < 16; i++)
		done(a), done(a), done(a), done(b);
}

static void spin(const char *byte, int value)
{
	while (__atomic_load_n(byte, __ATOMIC_ACQUIRE) != value)
		;
}

static void right_spinning_on_last_bytes(void)
{
	for (int i = 1; i < 40; i++) {
		int length = i % 3 ? 3 * i : i % 8 + 1;

		memset(slot(0), i, SLOT);
		WRITE(a, SIGNALED, slot(0), length, slot(1));
		spin(slot(1) + length - 1, i);
		MUST(!memcmp(slot(0), slot(1), length));
		done(a);

		READ(a, SIGNALED, slot(2), length, slot(0));
		spin(slot(2) + length - 1, i);
		MUST(slot(2)[0] == i);
		done(a);

		RECV(b, slot(3), SLOT);
		SEND(a, SIGNALED, slot(0), length);
		spin(slot(3) + length - 1, i);
		MUST(slot(3)[0] == i);
		done(a), done(b);
	}
}

static void right_spinning_on_a_footer(void)
{
	for (int length = 60; length <= 64; length += 4) {
		char *into = slot(length);

		memset(slot(0), 7, SLOT);
		RECV(b, into, SLOT);
		SEND(a, SIGNALED, slot(0), length);
		while (memcmp(into + length - 8, slot(0), 4 + sink))
			__asm__("" ::: "memory");
		sink = into[0] - 7;
		done(a), done(b);
	}
}

static void *reply_late(void *unused)
{
	sleep(3);
	SEND(b, SIGNALED, slot(2), 8);
	done(b);
	return unused;
}

static void right_waiting_long_for_a_later_event(void)
{
	pthread_t thread;
	struct ibv_wc wc;

	RECV(a, slot(3), SLOT);
	WRITE(a, SIGNALED, slot(0), 8, slot(1));
	usleep(100000);
	MUST(!ibv_req_notify_cq(a.cq, 0) && !pthread_create(&thread, NULL, reply_late, NULL));
	for (int left = 2; left;) {
		await_event();
		MUST(!ibv_req_notify_cq(a.cq, 0));
		while (ibv_poll_cq(a.cq, 1, &wc))
			left--;
	}
	MUST(!pthread_join(thread, NULL));
}

static void right_writes_land_in_order(void)
{
	for (int i = 1; i < 40; i++) {
		memset(p.memory, i, SIZE / 2);
		WRITE(a, 0, p.memory, SIZE / 2 - SLOT - i, p.memory + SIZE / 2 + i);
		WRITE(a, SIGNALED, p.memory, 1, p.memory + SIZE - 1);
		spin(p.memory + SIZE - 1, i);
		MUST(!memcmp(p.memory, p.memory + SIZE / 2 + i, SIZE / 2 - SLOT - i));
		done(a);
	}
}

static void right_fences(void)
{
	memset(slot(1), 7, SLOT);
	READ(a, SIGNALED, slot(0), SLOT, slot(1));
	WRITE(a, IBV_SEND_FENCE, slot(0), SLOT, slot(2));
	WRITE(a, SIGNALED, slot(3), SLOT, slot(1));
	done(a), done(a);
	MUST(slot(2)[SLOT - 1] == 7 && !slot(1)[0]);
}

static void right_reading_what_was_sent(void)
{
	memset(slot(0), 7, SLOT);
	RECV(b, slot(1), SLOT);
	SEND(a, 0, slot(0), SLOT);
	READ(a, SIGNALED, slot(2), SLOT, slot(1));
	done(a), done(b);
	MUST(slot(2)[0] == 7);
}

static void right_immediates_into_the_receives_own_buffer(void)
{
	memset(slot(0), 7, SLOT);
	RECV(b, slot(1), SLOT), RECV(b, slot(2), SLOT);
	WRITE(a, 0, slot(0), SLOT, slot(2));
	POST_IN(p.mr, a, IBV_WR_RDMA_WRITE_WITH_IMM, SIGNALED, slot(0), SLOT, slot(1));
	done(a), done(b);
	MUST(slot(1)[0] == 7 && slot(2)[0] == 7 && !ibv_destroy_qp(b.qp));
}

static void right_strings_beside_a_receive(void)
{
	strcpy(slot(0), "a short string");
	for (int i = 0; i < 8; i++) {
		RECV(b, slot(1) + 16 * i, 16), RECV(b, slot(1) + 16 * (i + 1), 16);
		SEND(a, SIGNALED, slot(0), 16);
		done(a), done(b);
		MUST(strlen(slot(1) + 16 * i) == 14 && !strcmp(slot(1) + 16 * i, slot(0)));
		SEND(a, SIGNALED, slot(0), 16);
		done(a), done(b);
	}
}

static void right_bytes_beyond_the_length(void)
{
	memset(slot(1), 7, SLOT);
	RECV(b, slot(1), SLOT);
	SEND(a, SIGNALED, slot(0), 11);
	MUST(done(b).byte_len == 11 && !slot(1)[10]);
	for (int i = 11; i < SLOT; i++)
		MUST(slot(1)[i] == 7);
	done(a);
}

static void right_deregistering_in_err(void)
{
	char *block = malloc(SLOT);
	struct ibv_mr *mr = registered(block, SLOT);

	RECV_IN(mr, b, block, SLOT / 2);
	POST_IN(mr, b, IBV_WR_RDMA_READ, SIGNALED, block + SLOT / 2, 8, slot(0));
	MUST(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) && !ibv_dereg_mr(mr));
	free(block);
	MUST(!ibv_destroy_qp(b.qp));
}

static void right_taking_a_short_poll_for_the_last(void)
{
	struct ibv_wc wcs[16];

	for (int round = 0; round < 8; round++) {
		MUST(!ibv_req_notify_cq(a.cq, 0));
		for (int i = 0; i < 8; i++)
			WRITE(a, SIGNALED, slot(0), 8, slot(1));
		for (int left = 8; left; left -= ibv_poll_cq(a.cq, 16, wcs)) {
			await_event();
			MUST(!ibv_req_notify_cq(a.cq, 0));
		}
	}
}

static void right_waiting_with_no_poll(void)
{
	memset(slot(0), 7, SLOT);
	WRITE(a, 0, slot(0), SLOT, slot(1));
	while (((volatile char *)slot(1))[SLOT - 1] != 7)
		usleep(1000);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(changed_send), CASE(changed_late_in_a_long_run), CASE(changed_after_a_sleep), CASE(changed_in_a_batch),
		CASE(deregistered_after_a_sleep), CASE(right_spinning_on_a_footer), CASE(right_waiting_long_for_a_later_event),
		CASE(freed_send),
		CASE(changed_receive), CASE(changed_shared_receive), CASE(watched_cleared_receive), CASE(watched_reposted_before_use),
		CASE(watched_send_taken_for_receive), CASE(watched_early_result), CASE(watched_result_after_a_sleep), CASE(watched_early_atomic),
		CASE(changed_result), CASE(overlapping_receives), CASE(overlapping_writes), CASE(sent_from_another_qps_read),
		CASE(unfenced_forward), CASE(unfenced_overwrite), CASE(deregistered_send), CASE(deregistered_receive), CASE(deregistered_target),
		CASE(unmapped_receive), CASE(cq_before_qp), CASE(device_before_region), CASE(handle_before_completion),
		CASE(unacknowledged_event), CASE(exit_before_completion), CASE(destroyed_before_completion), CASE(unseen_error),
		CASE(datagram_before_receive), CASE(small_cq), CASE(never_signalled), CASE(armed_late), CASE(no_grh),
		CASE(assumes_qps_keep_order), CASE(assumes_body_lands_in_order), CASE(assumes_polls_are_full),
		CASE(assumes_failures_have_opcodes), CASE(assumes_sends_have_lengths), CASE(right_reading_a_send_buffer),
		CASE(right_reusing_inline_data), CASE(right_reusing_what_was_answered), CASE(right_reusing_what_was_received),
		CASE(right_with_one_buffer_for_both_ways), CASE(right_as_benchmarks_do), CASE(right_spinning_on_last_bytes),
		CASE(right_writes_land_in_order), CASE(right_fences), CASE(right_reading_what_was_sent),
		CASE(right_immediates_into_the_receives_own_buffer), CASE(right_strings_beside_a_receive), CASE(right_bytes_beyond_the_length),
		CASE(right_deregistering_in_err), CASE(right_taking_a_short_poll_for_the_last), CASE(right_waiting_with_no_poll),
		{ 0 },
	};

	p = connected_pair(SIZE);
	connect_ends(&a, &b);
	return run_case(cases, argc, argv);
}
