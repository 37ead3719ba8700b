#include "link.h"

#include <stdlib.h>

enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_pd *pd;
static union ibv_gid gid;

struct end *open_end(bool with_channel)
{
	struct end *e = calloc(1, sizeof *e);
	struct ibv_comp_channel *channel = NULL;

	MUST(e);
	if (!pd) {
		struct ibv_device **devices = ibv_get_device_list(NULL);
		struct ibv_context *context;

		MUST(devices && devices[0]);
		MUST(context = ibv_open_device(devices[0]));
		MUST(ibv_query_gid(context, 1, 0, &gid) == 0);
		MUST(pd = ibv_alloc_pd(context));
	}
	if (with_channel)
		MUST(channel = ibv_create_comp_channel(pd->context));
	MUST(e->cq = ibv_create_cq(pd->context, 1 << 15, NULL, channel, 0));
	MUST(e->mr = ibv_reg_mr(pd, buffer(REGION), REGION, ACCESS));
	return e;
}

struct ibv_qp *make_qp(struct end *e)
{
	struct ibv_qp_init_attr init = {
		.send_cq = e->cq,
		.recv_cq = e->cq,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	MUST(qp);
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	return qp;
}

static void aim(struct ibv_qp *qp, union ibv_gid peer, uint32_t qpn)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = qpn,
		.ah_attr = {.is_global = 1, .grh = {.dgid = peer, .hop_limit = 64}, .port_num = 1},
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					      IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

void connect_over(int fd, struct end *e, struct ibv_qp **qps, int n)
{
	struct {
		union ibv_gid gid;
		uint64_t addr, key;
	} peer = {gid, (uintptr_t)e->mr->addr, e->mr->rkey};
	uint32_t *numbers = buffer(n * sizeof *numbers);

	for (int i = 0; i < n; i++)
		numbers[i] = qps[i]->qp_num;
	swap(fd, &peer, sizeof peer);
	swap(fd, numbers, n * sizeof *numbers);
	e->peer_addr = peer.addr;
	e->peer_key = peer.key;
	for (int i = 0; i < n; i++)
		aim(qps[i], peer.gid, numbers[i]);
	free(numbers);
	barrier(fd);
}

void connect_local(struct ibv_qp *a, struct ibv_qp *b)
{
	aim(a, gid, b->qp_num);
	aim(b, gid, a->qp_num);
}

void post_recv(struct end *e, struct ibv_qp *qp, uint32_t size)
{
	struct ibv_sge sge = {(uintptr_t)e->mr->addr, size, e->mr->lkey};
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

	MUST(ibv_post_recv(qp, &wr, &bad) == 0);
}

void post(struct end *e, struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t size)
{
	struct ibv_sge sge = {(uintptr_t)e->mr->addr, size, e->mr->lkey};
	struct ibv_send_wr *bad, wr = {
		.wr_id = (uintptr_t)qp,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = op,
		.wr.rdma = {e->peer_addr, e->peer_key},
	};

	MUST(ibv_post_send(qp, &wr, &bad) == 0);
}

void poll_once(struct end *e)
{
	struct ibv_wc wc[DEPTH];
	int n = ibv_poll_cq(e->cq, DEPTH, wc);

	MUST(n >= 0);
	for (int i = 0; i < n; i++) {
		MUST(wc[i].status == IBV_WC_SUCCESS);
		if (wc[i].opcode & IBV_WC_RECV)
			e->received++;
		else
			e->sent++;
	}
}

void await(struct end *e, long sent, long received)
{
	while (e->sent < sent || e->received < received)
		poll_once(e);
	e->sent -= sent;
	e->received -= received;
}

void bounce(struct end *e, struct ibv_qp *qp, bool first)
{
	if (first) {
		post(e, qp, IBV_WR_SEND, SMALL);
		await(e, 1, 1);
		post_recv(e, qp, SMALL);
		return;
	}
	await(e, 0, 1);
	post_recv(e, qp, SMALL);
	post(e, qp, IBV_WR_SEND, SMALL);
	await(e, 1, 0);
}
