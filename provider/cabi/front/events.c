/*
 * Completion channels and asynchronous events.
 *
 * Each queue's descriptor is a semaphore. A thread waits by reading it here in C, so that signals,
 * cancellation and O_NONBLOCK act as the program expects, and then takes one event from the engine.
 * The engine answers EAGAIN when that event's object was destroyed meanwhile. Taking and counting
 * an event are one step under the context's mutex, so a destroying thread misses none.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "context.h"
#include "descriptors.h"

TV_EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct tv_channel *channel = calloc(1, sizeof *channel);

	if (!channel)
		return NULL;
	channel->ibv.context = context;
	return tv_created(channel, tv_may_create(context) ?: TV_CALL(context, create_channel, tv_context(context), channel));
}

TV_EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return tv_destroyed(channel, TV_CALL(channel->context, destroy_channel, (struct tv_channel *)channel));
}

static int read_token(struct ibv_context *context, int fd)
{
	uint64_t token;

	if (tv_inherited(context))
		return tv_result(EIO);
	if (fd < TV_MAX_FD && !(tv_entry(fd) & TV_LENT))
		return tv_result(EBADF); /* the program has closed it, and the number may be a file's by now */
	return read(fd, &token, sizeof token) < 0 ? errno : 0;
}

/* A thread that is about to sleep first serves the sockets for a moment: waking it costs far more. */
static int await_completion(struct ibv_comp_channel *channel)
{
	pthread_testcancel();
	if (!(fcntl(channel->fd, F_GETFL) & O_NONBLOCK) &&
	    !tv_hot_call(channel->context, TV_SPIN_CHANNEL, channel, NULL))
		return 0;
	return read_token(channel->context, channel->fd);
}

void tv_await_acks(struct ibv_context *context, pthread_mutex_t *mutex, pthread_cond_t *cond,
		   const uint32_t *handed_out, const uint32_t *acknowledged)
{
	pthread_mutex_lock(&context->mutex);
	uint32_t due = *handed_out;
	pthread_mutex_unlock(&context->mutex);

	struct timespec patience;
	clock_gettime(CLOCK_REALTIME, &patience);
	patience.tv_sec += 2;
	pthread_mutex_lock(mutex);
	for (bool told = false; (int32_t)(due - *acknowledged) > 0;)
		if (told)
			pthread_cond_wait(cond, mutex);
		else if ((told = pthread_cond_timedwait(cond, mutex, &patience)))
			tv_refuse(context, "a destroy", EDEADLK, "it waits until the object's events have been acknowledged; call ibv_ack_cq_events or ibv_ack_async_event first");
	pthread_mutex_unlock(mutex);
}

static void acknowledge(struct ibv_context *context, pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *count,
			unsigned more)
{
	if (tv_inherited(context))
		return;
	pthread_mutex_lock(mutex);
	*count += more;
	pthread_cond_broadcast(cond);
	pthread_mutex_unlock(mutex);
}

TV_EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	struct ibv_context *context = channel->context;
	struct tv_cq *taken;
	int rc;

	do {
		if (await_completion(channel))
			return -1;
		pthread_mutex_lock(&context->mutex);
		rc = tv_hot_call(context, TV_TAKE_CQ_EVENT, channel, &taken);
		if (!rc)
			taken->comp_events++;
		pthread_mutex_unlock(&context->mutex);
	} while (rc == EAGAIN);
	if (rc)
		return -1;
	*cq = ibv_cq_ex_to_cq(&taken->ibv);
	*cq_context = taken->ibv.cq_context;
	return 0;
}

TV_EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	acknowledge(cq->context, &cq->mutex, &cq->cond, &cq->comp_events_completed, count);
}

enum element { OF_DEVICE, OF_CQ, OF_QP, OF_SRQ, OF_WQ };

static enum element element_of(const struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		return OF_CQ;
	case IBV_EVENT_QP_FATAL ... IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		return OF_QP;
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		return OF_SRQ;
	case IBV_EVENT_WQ_FATAL:
		return OF_WQ;
	default:
		return OF_DEVICE;
	}
}

static void count_event(const struct ibv_async_event *event)
{
	switch (element_of(event)) {
	case OF_CQ:
		((struct tv_cq *)event->element.cq)->async_events++;
		break;
	case OF_QP:
		((struct tv_qp *)event->element.qp)->events++;
		break;
	case OF_SRQ:
		((struct tv_srq *)event->element.srq)->events++;
		break;
	case OF_WQ:
		((struct tv_wq *)event->element.wq)->events++;
		break;
	case OF_DEVICE:
		break;
	}
}

TV_EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	int rc;

	do {
		if (tv_take_over(context) || read_token(context, context->async_fd))
			return -1;
		pthread_mutex_lock(&context->mutex);
		rc = TV_CALL(context, take_async_event, tv_context(context), event);
		if (!rc)
			count_event(event);
		pthread_mutex_unlock(&context->mutex);
	} while (rc == EAGAIN);
	return rc ? -1 : 0;
}

TV_EXPORT void ibv_ack_async_event(struct ibv_async_event *event)
{
	struct ibv_cq *cq = event->element.cq;
	struct ibv_qp *qp = event->element.qp;
	struct ibv_srq *srq = event->element.srq;
	struct ibv_wq *wq = event->element.wq;

	switch (element_of(event)) {
	case OF_CQ:
		acknowledge(cq->context, &cq->mutex, &cq->cond, &cq->async_events_completed, 1);
		break;
	case OF_QP:
		acknowledge(qp->context, &qp->mutex, &qp->cond, &qp->events_completed, 1);
		break;
	case OF_SRQ:
		acknowledge(srq->context, &srq->mutex, &srq->cond, &srq->events_completed, 1);
		break;
	case OF_WQ:
		acknowledge(wq->context, &wq->mutex, &wq->cond, &wq->events_completed, 1);
		break;
	case OF_DEVICE:
		break;
	}
}
