/* Two connected RC QPs on one CQ, for programs that test something else. */
#include <infiniband/verbs.h>
#include <string.h>

#include "must.h"

struct pair {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp[2];
	struct ibv_mr *mr;
	char *memory;
};

struct address {
	union ibv_gid gid;
	uint32_t qpn, key;
	uint64_t memory;
};

enum { RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static inline struct pair open_pair(size_t size)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct pair p;

	MUST(list && list[0] && (p.context = ibv_open_device(list[0])));
	ibv_free_device_list(list);
	MUST((p.pd = ibv_alloc_pd(p.context)) && (p.channel = ibv_create_comp_channel(p.context)));
	MUST((p.cq = ibv_create_cq(p.context, 4096, NULL, p.channel, 0)));
	MUST((p.memory = calloc(1, size)) && (p.mr = ibv_reg_mr(p.pd, p.memory, size, RIGHTS)));
	for (int i = 0; i < 2; i++) {
		struct ibv_qp_init_attr init = {
			.send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { 1024, 1024, 2, 2, 64 }
		};
		MUST((p.qp[i] = ibv_create_qp(p.pd, &init)));
	}
	return p;
}

static inline struct address address_of(struct pair *p, int i)
{
	struct address a = { .qpn = p->qp[i]->qp_num, .key = p->mr->rkey, .memory = (uintptr_t)p->memory };

	MUST(!ibv_query_gid(p->context, 1, 0, &a.gid));
	return a;
}

static inline void aim(struct ibv_qp *qp, struct address to)
{
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = RIGHTS, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = to.qpn, .ah_attr = { .is_global = 1, .port_num = 1, .grh.dgid = to.gid },
		.max_rd_atomic = 8, .max_dest_rd_atomic = 8, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};

	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					    IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline struct pair connected_pair(size_t size)
{
	struct pair p = open_pair(size);

	aim(p.qp[0], address_of(&p, 1));
	aim(p.qp[1], address_of(&p, 0));
	return p;
}

/* Posts from the start of the memory on the first QP. */
static inline int post(struct pair *p, enum ibv_wr_opcode opcode, uint32_t size, uint64_t to, uint32_t key)
{
	struct ibv_sge sge = { (uintptr_t)p->memory, size, p->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = opcode, .send_flags = IBV_SEND_SIGNALED, .sg_list = &sge, .num_sge = 1, .wr.rdma = { to, key }
	};

	return ibv_post_send(p->qp[0], &wr, &bad);
}

static inline void post_receive(struct ibv_qp *qp)
{
	struct ibv_recv_wr *bad, wr = { 0 };

	MUST(!ibv_post_recv(qp, &wr, &bad));
}

static inline struct ibv_wc next(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int n;

	while (!(n = ibv_poll_cq(cq, 1, &wc)))
		;
	MUST(n == 1);
	return wc;
}

/* Writes the first size bytes, filled afresh, over the next, and checks them. */
static inline void copy_once(struct pair *p, size_t size)
{
	memset(p->memory, p->memory[0] + 1, size);
	MUST(!post(p, IBV_WR_RDMA_WRITE, size, (uintptr_t)p->memory + size, p->mr->rkey));
	MUST(next(p->cq).status == IBV_WC_SUCCESS);
	MUST(!memcmp(p->memory, p->memory + size, size));
}
