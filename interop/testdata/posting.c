/* Posts each of many requests to a QP in a state, by ibv_post_send and by ibv_wr_*, and prints what becomes of it. */
#include "pair.h"

static int by_batch(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

	ibv_wr_start(ex);
	ex->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	switch (wr->opcode) {
	case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(ex, 0, 0); break;
	case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(ex, 0, 0, 0); break;
	case IBV_WR_SEND: ibv_wr_send(ex); break;
	case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(ex, 0); break;
	case IBV_WR_RDMA_READ: ibv_wr_rdma_read(ex, 0, 0); break;
	case IBV_WR_ATOMIC_CMP_AND_SWP: ibv_wr_atomic_cmp_swp(ex, 0, 0, 0, 0); break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(ex, 0, 0, 0); break;
	case IBV_WR_LOCAL_INV: ibv_wr_local_inv(ex, 0); break;
	default: ibv_wr_send_inv(ex, 0);
	}
	if (qp->qp_type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(ex, wr->wr.ud.ah, 2, 0);
	if (wr->send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(ex, (void *)wr->sg_list->addr, wr->sg_list->length);
	else
		ibv_wr_set_sge_list(ex, wr->num_sge, wr->sg_list);
	return ibv_wr_complete(ex);
}

/* Each line of input has the QP's type and state, and the request's opcode, flags, elements, inline bytes and whether it has an address. */
int main(void)
{
	struct pair p = open_pair(1000);
	struct ibv_ah *ah = ibv_create_ah(p.pd, &(struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh.dgid = address_of(&p, 0).gid });
	int type, state, opcode, flags, count, inlined, addressed;

	while (scanf("%d %d %d %d %d %d %d", &type, &state, &opcode, &flags, &count, &inlined, &addressed) == 7) {
		struct ibv_qp *qp = ibv_create_qp_ex(p.context, &(struct ibv_qp_init_attr_ex){
			.send_cq = p.cq, .recv_cq = p.cq, .cap = { 4, 4, 2, 2, 64 }, .qp_type = type, .pd = p.pd,
			.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND });
		struct ibv_sge list[] = { { (uintptr_t)p.memory, inlined ?: 8, 0 }, { 0, 16, 0 }, { 0, 32, 0 } };
		struct ibv_send_wr *bad, wr = {
			.opcode = opcode, .send_flags = flags | (inlined ? IBV_SEND_INLINE : 0), .sg_list = list, .num_sge = inlined ? 1 : count,
			.wr.ud.ah = addressed ? ah : NULL,
		};

		MUST(qp && !ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
		for (int way = 0; way < 2; way++) {
			int refusal = way ? by_batch(qp, &wr) : ibv_post_send(qp, &wr, &bad);
			struct ibv_wc wc = refusal ? (struct ibv_wc){ 0 } : next(p.cq);

			printf("= %d %d %d\n", refusal, wc.opcode, wc.byte_len);
		}
		MUST(!ibv_destroy_qp(qp));
	}
	return 0;
}
