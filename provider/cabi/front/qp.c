/* Queue pairs. */
#include <stdlib.h>
#include <string.h>

#include "context.h"

/* The queues that a QP is given may have stayed with the parent of a fork. */
static int check_parts(const struct ibv_qp *qp)
{
#define IS_INHERITED(part) (qp->part && tv_inherited(qp->part->context))
	return IS_INHERITED(pd) || IS_INHERITED(send_cq) || IS_INHERITED(recv_cq) || IS_INHERITED(srq) ? EIO : 0;
}

struct tv_qp *tv_new_qp(struct ibv_context *context, void *qp_context, enum ibv_qp_type type)
{
	struct tv_qp *qp = calloc(1, sizeof *qp);

	if (qp)
		qp->ibv.qp_base = (struct ibv_qp){
			.context = context,
			.qp_context = qp_context,
			.state = IBV_QPS_RESET,
			.qp_type = type,
			.mutex = PTHREAD_MUTEX_INITIALIZER,
			.cond = PTHREAD_COND_INITIALIZER,
		};
	return qp;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	if (attr->qp_type == IBV_QPT_XRC_RECV)
		return tv_xrc_qp(context, attr->comp_mask & IBV_QP_INIT_ATTR_XRCD ? attr->xrcd : NULL, attr->qp_context, NULL);
	struct tv_qp *qp = tv_new_qp(context, attr->qp_context, attr->qp_type);
	if (!qp)
		return NULL;
	if (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
		tv_set_batch_ops(&qp->ibv);
	struct ibv_qp *base = &qp->ibv.qp_base;
	base->pd = attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL;
	base->send_cq = attr->send_cq;
	if (attr->qp_type != IBV_QPT_XRC_SEND) {
		base->recv_cq = attr->recv_cq;
		base->srq = attr->srq;
	}
	if (attr->comp_mask & IBV_QP_INIT_ATTR_IND_TABLE && attr->rwq_ind_tbl && tv_inherited(attr->rwq_ind_tbl->context))
		return tv_created(qp, EIO);
	int rc = tv_may_create(context) ?: check_parts(&qp->ibv.qp_base) ?: TV_CALL(context, create_qp, tv_context(context), qp, attr);
	return tv_created(qp, rc);
}

TV_EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex ex = { 0 };

	memcpy(&ex, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
	ex.comp_mask = IBV_QP_INIT_ATTR_PD;
	ex.pd = pd;
	struct ibv_qp *qp = create_qp_ex(pd->context, &ex);
	if (qp)
		attr->cap = ex.cap;
	return qp;
}

TV_EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *ibv)
{
	struct tv_qp *qp = (struct tv_qp *)ibv;

	return qp->ibv.wr_start ? &qp->ibv : NULL;
}

TV_EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	int rc = TV_CALL(qp->context, modify_qp, (struct tv_qp *)qp, attr, mask);

	if (!rc && mask & IBV_QP_STATE)
		qp->state = attr->qp_state;
	return rc;
}

static int modify_qp_rate_limit(struct ibv_qp *qp, struct ibv_qp_rate_limit_attr *attr)
{
	return TV_CALL(qp->context, limit_rate, (struct tv_qp *)qp, attr);
}

TV_EXPORT int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	struct ibv_qp_attr all = { 0 };
	struct ibv_qp_init_attr made = {
		.qp_context = qp->qp_context,
		.send_cq = qp->send_cq,
		.recv_cq = qp->recv_cq,
		.srq = qp->srq,
		.cap = ((struct tv_qp *)qp)->cap,
		.qp_type = qp->qp_type,
		.sq_sig_all = ((struct tv_qp *)qp)->signal_all,
	};
	int rc = TV_CALL(qp->context, query_qp, (struct tv_qp *)qp, &all);

	if (rc)
		return rc;
	/* A program built before rate_limit existed has no room for it. */
	memcpy(attr, &all, mask & IBV_QP_RATE_LIMIT ? sizeof all : offsetof(struct ibv_qp_attr, rate_limit));
	if (init)
		*init = made;
	if (mask & IBV_QP_STATE)
		qp->state = all.qp_state;
	return 0;
}

/* Within one message only the last eight bytes are ordered, which this call cannot express. */
TV_EXPORT int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	(void)qp, (void)opcode, (void)flags;
	return 0;
}

TV_EXPORT int ibv_destroy_qp(struct ibv_qp *ibv)
{
	struct tv_qp *qp = (struct tv_qp *)ibv;
	int rc = TV_CALL(ibv->context, destroy_qp, qp);

	if (!rc)
		tv_await_acks(ibv->context, &ibv->mutex, &ibv->cond, &qp->events, &ibv->events_completed);
	return tv_destroyed(qp, rc);
}

/* On an Ethernet link the GID alone names a group. */
TV_EXPORT int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	(void)lid;
	return TV_CALL(qp->context, attach_mcast, (struct tv_qp *)qp, (union ibv_gid *)gid);
}

TV_EXPORT int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	(void)lid;
	return TV_CALL(qp->context, detach_mcast, (struct tv_qp *)qp, (union ibv_gid *)gid);
}

void tv_set_qp_ops(struct verbs_context *verbs)
{
	verbs->create_qp_ex = create_qp_ex;
	verbs->modify_qp_rate_limit = modify_qp_rate_limit;
}
