/* What raw packet QPs add: flows and their counters, work queues and their tables. */
#include <stdlib.h>

#include "context.h"

static struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr)
{
	struct tv_flow *flow = calloc(1, sizeof *flow);

	if (!flow)
		return NULL;
	flow->ibv.context = qp->context;
	return tv_created(flow, tv_check_room() ?: TV_CALL(qp->context, create_flow, (struct tv_qp *)qp, flow, attr));
}

static int destroy_flow(struct ibv_flow *flow)
{
	return tv_destroyed(flow, TV_CALL(flow->context, destroy_flow, (struct tv_flow *)flow));
}

static struct ibv_counters *create_counters(struct ibv_context *context, struct ibv_counters_init_attr *attr)
{
	struct tv_counters *counters = calloc(1, sizeof *counters);

	if (!counters)
		return NULL;
	counters->ibv.context = context;
	return tv_created(counters, tv_may_create(context) ?: TV_CALL(context, create_counters, tv_context(context), counters, attr));
}

static int attach_counter(struct ibv_counters *counters, struct ibv_counter_attach_attr *attr, struct ibv_flow *flow)
{
	return TV_CALL(counters->context, attach_counter, (struct tv_counters *)counters, attr, flow);
}

static int read_counters(struct ibv_counters *counters, uint64_t *values, uint32_t count, uint32_t flags)
{
	return TV_CALL(counters->context, read_counters, (struct tv_counters *)counters, values, count, flags);
}

static int destroy_counters(struct ibv_counters *counters)
{
	return tv_destroyed(counters, TV_CALL(counters->context, destroy_counters, (struct tv_counters *)counters));
}

/* The header's ibv_create_wq sets up the mutex and the condition. */
static struct ibv_wq *create_wq(struct ibv_context *context, struct ibv_wq_init_attr *attr)
{
	struct tv_wq *wq = calloc(1, sizeof *wq);

	if (!wq)
		return NULL;
	wq->ibv = (struct ibv_wq){ .context = context, .wq_context = attr->wq_context, .pd = attr->pd, .cq = attr->cq, .post_recv = tv_post_wq_recv };
	int rc = tv_may_create(context) ?: (attr->cq && tv_inherited(attr->cq->context)) || (attr->pd && tv_inherited(attr->pd->context)) ? EIO : 0;
	return tv_created(wq, rc ?: TV_CALL(context, create_wq, tv_context(context), wq, attr));
}

static int modify_wq(struct ibv_wq *wq, struct ibv_wq_attr *attr)
{
	return TV_CALL(wq->context, modify_wq, (struct tv_wq *)wq, attr);
}

static int destroy_wq(struct ibv_wq *ibv)
{
	struct tv_wq *wq = (struct tv_wq *)ibv;
	int rc = TV_CALL(ibv->context, destroy_wq, wq);

	if (!rc)
		tv_await_acks(ibv->context, &ibv->mutex, &ibv->cond, &wq->events, &ibv->events_completed);
	return tv_destroyed(wq, rc);
}

static struct ibv_rwq_ind_table *create_table(struct ibv_context *context, struct ibv_rwq_ind_table_init_attr *attr)
{
	struct tv_wq_table *table = calloc(1, sizeof *table);

	if (!table)
		return NULL;
	table->ibv.context = context;
	return tv_created(table, tv_may_create(context) ?: TV_CALL(context, create_table, tv_context(context), table, attr));
}

static int destroy_table(struct ibv_rwq_ind_table *table)
{
	return tv_destroyed(table, TV_CALL(table->context, destroy_table, (struct tv_wq_table *)table));
}

void tv_set_ethernet_ops(struct verbs_context *verbs)
{
	verbs->ibv_create_flow = create_flow;
	verbs->ibv_destroy_flow = destroy_flow;
	verbs->create_counters = create_counters;
	verbs->attach_counters_point_flow = attach_counter;
	verbs->read_counters = read_counters;
	verbs->destroy_counters = destroy_counters;
	verbs->create_wq = create_wq;
	verbs->modify_wq = modify_wq;
	verbs->destroy_wq = destroy_wq;
	verbs->create_rwq_ind_table = create_table;
	verbs->destroy_rwq_ind_table = destroy_table;
}
