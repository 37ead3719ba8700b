/* XRC domains, and what they hold. */
#include <stdlib.h>

#include "context.h"

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
	struct tv_xrcd *xrcd = calloc(1, sizeof *xrcd);

	if (!xrcd)
		return NULL;
	xrcd->ibv.context = context;
	return tv_created(xrcd, tv_may_create(context) ?: TV_CALL(context, open_xrcd, tv_context(context), xrcd, attr));
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
	return tv_destroyed(xrcd, TV_CALL(xrcd->context, close_xrcd, xrcd));
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
	enum { NEEDED = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ };
	const char *verb = "ibv_create_srq_ex";
	int type = attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC;

	if (type == IBV_SRQT_BASIC && attr->comp_mask & IBV_SRQ_INIT_ATTR_PD && attr->pd)
		return ibv_create_srq(attr->pd, (struct ibv_srq_init_attr *)attr);
	if (type != IBV_SRQT_XRC && type != IBV_SRQT_BASIC)
		return tv_created(NULL, tv_refuse(context, verb, EOPNOTSUPP, "tag matching is not supported"));
	if (attr->comp_mask != NEEDED || !attr->pd || !attr->xrcd || !attr->cq)
		return tv_created(NULL, tv_refuse(context, verb, EINVAL, "an SRQ needs a pd, and one for XRC an xrcd and a cq too"));
	struct tv_srq *srq = tv_new_srq(attr->pd, attr->srq_context);
	if (!srq)
		return NULL;
	int rc = tv_may_create(attr->pd->context) ?: tv_inherited(attr->cq->context) ? tv_result(EIO) : 0;
	return tv_created(srq, rc ?: TV_CALL(attr->xrcd->context, create_xrc_srq, srq, attr));
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
	*number = ((struct tv_srq *)srq)->number;
	return *number ? 0 : tv_refuse(srq->context, "ibv_get_srq_num", EOPNOTSUPP, "only an SRQ for XRC has a number");
}

struct ibv_qp *tv_xrc_qp(struct ibv_context *context, struct ibv_xrcd *xrcd, void *qp_context, uint32_t *number)
{
	if (!xrcd)
		return tv_created(NULL, tv_refuse(context, number ? "ibv_open_qp" : "ibv_create_qp", EINVAL, "a QP of type XRC_RECV needs an xrcd"));
	struct tv_qp *qp = tv_new_qp(context, qp_context, IBV_QPT_XRC_RECV);
	return qp ? tv_created(qp, tv_may_create(context) ?: TV_CALL(xrcd->context, xrc_qp, xrcd, qp, number)) : NULL;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
	enum { NEEDED = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE };

	if ((attr->comp_mask & ~IBV_QP_OPEN_ATTR_CONTEXT) != NEEDED || attr->qp_type != IBV_QPT_XRC_RECV)
		return tv_created(NULL, tv_refuse(context, "ibv_open_qp", EINVAL, "it takes a number, an xrcd and the type XRC_RECV"));
	return tv_xrc_qp(context, attr->xrcd, attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL, &attr->qp_num);
}

void tv_set_xrc_ops(struct verbs_context *verbs)
{
	verbs->open_xrcd = open_xrcd;
	verbs->close_xrcd = close_xrcd;
	verbs->create_srq_ex = create_srq_ex;
	verbs->get_srq_num = get_srq_num;
	verbs->open_qp = open_qp;
}
