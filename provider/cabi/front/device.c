/* The device list, and contexts. */
#include <endian.h>
#include <stdlib.h>

#include "context.h"

/* Vendor libraries read the private fields that follow struct ibv_device, and must find zeros. */
static struct {
	struct ibv_device ibv;
	char private_fields[256];
} device = { .ibv = {
	.node_type = IBV_NODE_CA,
	.transport_type = IBV_TRANSPORT_IB,
	.name = "tcpverbs0",
	.dev_name = "uverbs0",
	.dev_path = "/sys/class/infiniband_verbs/uverbs0",
	.ibdev_path = "/sys/class/infiniband/tcpverbs0",
} };

TV_EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(2, sizeof *list);

	if (list)
		list[0] = &device.ibv;
	if (count)
		*count = list ? 1 : 0;
	return list;
}

TV_EXPORT void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

TV_EXPORT const char *ibv_get_device_name(struct ibv_device *dev)
{
	return dev->name;
}

/* The index is the kernel's, for netlink, and the kernel knows no such device. */
TV_EXPORT int ibv_get_device_index(struct ibv_device *dev)
{
	(void)dev;
	return -1;
}

TV_EXPORT __be64 ibv_get_device_guid(struct ibv_device *dev)
{
	uint64_t guid;

	(void)dev;
	return TV_CALL_LOADING(device_guid, &guid) ? 0 : htobe64(guid);
}

void tv_init_context(struct tv_context *context, unsigned generation)
{
	struct verbs_context *verbs = &context->verbs;

	verbs->sz = sizeof *verbs;
	verbs->context.device = &device.ibv;
	verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
	pthread_mutex_init(&verbs->context.mutex, NULL);
	tv_set_query_ops(verbs);
	tv_set_memory_ops(verbs);
	tv_set_cq_ops(verbs);
	tv_set_qp_ops(verbs);
	tv_set_post_ops(verbs);
	context->generation = generation;
}

TV_EXPORT struct ibv_context *ibv_open_device(struct ibv_device *dev)
{
	struct tv_context *context = calloc(1, sizeof *context);

	(void)dev;
	if (!context)
		return NULL;
	tv_init_context(context, tv_generation);
	return tv_created(context, tv_load() ?: tv_check_room() ?: TV_CALL_AT(tv_generation, open_device, context)) ? &context->verbs.context : NULL;
}

TV_EXPORT int ibv_close_device(struct ibv_context *context)
{
	if (tv_inherited(context))
		return tv_close_inherited(context) ? -1 : 0;
	if (TV_CALL(context, close_device, tv_context(context)))
		return -1;
	free(tv_context(context));
	return 0;
}

/* Registration pins nothing, so a fork needs no preparation. */

TV_EXPORT int ibv_fork_init(void)
{
	return 0;
}

TV_EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}
