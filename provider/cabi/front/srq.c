/* Shared receive queues. */
#include <stdlib.h>

#include "context.h"
#include "post.h"

struct tv_srq *tv_new_srq(struct ibv_pd *pd, void *srq_context)
{
	struct tv_srq *srq = calloc(1, sizeof *srq);

	if (!srq)
		return NULL;
	srq->ibv = (struct ibv_srq){
		.context = pd->context,
		.srq_context = srq_context,
		.pd = pd,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	return srq;
}

TV_EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct tv_srq *srq = tv_new_srq(pd, attr->srq_context);

	if (!srq)
		return NULL;
	return tv_created(srq, tv_may_create(pd->context) ?: TV_CALL(pd->context, create_srq, (struct tv_pd *)pd, srq, &attr->attr));
}

TV_EXPORT int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	struct tv_queue *queue = &((struct tv_srq *)srq)->receives;
	int rc = tv_result(tv_enter(tv_context(srq->context)->generation));

	if (rc)
		return rc;
	tv_lock_queue(queue); /* a new size is a new ring */
	rc = TV_ENGINE(modify_srq, (struct tv_srq *)srq, attr, mask);
	tv_unlock_queue(queue);
	tv_leave();
	return tv_result(rc);
}

TV_EXPORT int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	return TV_CALL(srq->context, query_srq, (struct tv_srq *)srq, attr);
}

TV_EXPORT int ibv_destroy_srq(struct ibv_srq *ibv)
{
	struct tv_srq *srq = (struct tv_srq *)ibv;
	int rc = TV_CALL(ibv->context, destroy_srq, srq);

	if (!rc)
		tv_await_acks(ibv->context, &ibv->mutex, &ibv->cond, &srq->events, &ibv->events_completed);
	return tv_destroyed(srq, rc);
}
