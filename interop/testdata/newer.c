/* Verbs and rdma_cm calls that Debian 12's headers lack. */
#include <rdma/rdma_cma.h>

#include "pair.h"

static enum ibv_wc_status flush(struct pair *p, struct ibv_qp *qp, uint32_t key)
{
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

	ibv_wr_start(ex);
	ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_flush(ex, key, (uintptr_t)p->memory, 100, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	MUST(!ibv_wr_complete(ex));
	struct ibv_wc wc = next(p->cq);
	MUST(wc.status || wc.opcode == IBV_WC_FLUSH);
	return wc.status;
}

int main(void)
{
	struct pair p = open_pair(4096);
	struct ibv_mr *mr = ibv_reg_mr(p.pd, p.memory, 4096, RIGHTS | IBV_ACCESS_FLUSH_GLOBAL);
	struct ibv_qp_init_attr_ex init = {
		.send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 }, .pd = p.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_FLUSH,
	};

	MUST(mr && (p.qp[0] = ibv_create_qp_ex(p.context, &init)));
	aim(p.qp[0], address_of(&p, 1));
	aim(p.qp[1], address_of(&p, 0));
	MUST(flush(&p, p.qp[0], mr->rkey) == IBV_WC_SUCCESS);
	MUST(flush(&p, p.qp[0], p.mr->rkey) == IBV_WC_REM_ACCESS_ERR);

	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	MUST(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_write_cm_event(id, RDMA_CM_EVENT_USER, -5, 0x1122334455667788));
	MUST(!rdma_get_cm_event(channel, &event));
	MUST(event->id == id && event->event == RDMA_CM_EVENT_USER && event->status == -5 && event->param.arg == 0x1122334455667788);
	MUST(!rdma_ack_cm_event(event) && !rdma_destroy_id(id));
}
