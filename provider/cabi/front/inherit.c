/*
 * Lets the child of a fork use the contexts and protection domains that it has inherited, as
 * librdmacm does with those that it keeps. They hold no state, so the child's engine makes new ones
 * behind the same structs. Other objects stay the parent's, and are refused.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>

#include "../held.h"
#include "context.h"
#include "descriptors.h"

static pthread_mutex_t taking = PTHREAD_MUTEX_INITIALIZER;

/* The context of every object that was left behind. No engine has its generation. */
static struct tv_context lost;

void tv_contexts_in_child(void)
{
	pthread_mutex_init(&taking, NULL);
}

static int renew_domain(struct tv_context *context, struct tv_domain *domain)
{
	if (!domain->parent_of)
		return TV_CALL_AT(tv_generation, alloc_pd, context, &domain->pd);
	if (domain->parent_of->ibv.context != domain->pd.ibv.context)
		return EIO;
	return TV_CALL_AT(tv_generation, alloc_parent_domain, domain->parent_of, &domain->pd);
}

static int take_over(struct tv_context *context)
{
	struct ibv_context *ibv = &context->verbs.context;
	const struct tv_held *held = context->go;
	int flags = tv_entry(ibv->async_fd) & TV_INHERITED ? fcntl(ibv->async_fd, F_GETFL) : 0;
	int old_async = ibv->async_fd, old_cmd = ibv->cmd_fd;
	int rc = TV_CALL_LOADING(open_device, context, ibv->device->name);

	if (rc)
		return rc;
	fcntl(ibv->async_fd, F_SETFL, flags);
	tv_close_if_inherited(old_async);
	tv_close_if_inherited(old_cmd);
	pthread_mutex_init(&ibv->mutex, NULL);
	if (!lost.generation)
		tv_init_context(&lost, ibv->device, UINT_MAX);
	while ((held = held->next))
		if (!held->is_domain || renew_domain(context, (struct tv_domain *)held->context))
			*held->context = &lost.verbs.context;
	__atomic_store_n(&context->generation, tv_generation, __ATOMIC_RELEASE);
	return 0;
}

int tv_take_over(struct ibv_context *context)
{
	int cancel;

	if (!tv_inherited(context))
		return 0;
	if (tv_context(context) == &lost)
		return tv_result(EIO);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	pthread_mutex_lock(&taking);
	int rc = tv_inherited(context) ? take_over(tv_context(context)) : 0;
	pthread_mutex_unlock(&taking);
	pthread_setcancelstate(cancel, NULL);
	return tv_result(rc);
}

int tv_close_inherited(struct ibv_context *context)
{
	if (tv_context(context) == &lost)
		return tv_result(EIO);
	tv_close_if_inherited(context->async_fd);
	tv_close_if_inherited(context->cmd_fd);
	free(tv_context(context));
	return 0;
}
