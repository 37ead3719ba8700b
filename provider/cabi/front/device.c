/* The device list, and contexts. */
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "context.h"

/* Vendor libraries read the private fields that follow struct ibv_device, and must find zeros. */
struct device {
	struct ibv_device ibv;
	char private_fields[256];
};

/* A device outlives its list, and is known by its address, so each is made once, unless the settings rename it. */
static struct ibv_device *device_at(int index, const char *name)
{
	static struct device *made[TV_MAX_DEVICES];
	struct device *known = __atomic_load_n(&made[index], __ATOMIC_ACQUIRE), *d;

	if (known && !strcmp(known->ibv.name, name))
		return &known->ibv;
	if (!(d = calloc(1, sizeof *d)))
		return NULL;
	d->ibv = (struct ibv_device){ .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB };
	strcpy(d->ibv.name, name);
	sprintf(d->ibv.dev_name, "uverbs%d", index);
	sprintf(d->ibv.dev_path, "/sys/class/infiniband_verbs/uverbs%d", index);
	sprintf(d->ibv.ibdev_path, "/sys/class/infiniband/%s", name);
	if (__atomic_compare_exchange_n(&made[index], &known, d, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
		return &d->ibv;
	free(d);
	return &known->ibv;
}

/* Listing the one device of the usual settings loads no engine. */
TV_EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
	const char *addr = getenv("TCPVERBS_ADDR"), *like = getenv("TCPVERBS_LIKE");
	bool unusual = (like && *like) || (addr && (strpbrk(addr, ",; \t\n") || strcasestr(addr, "all")));
	struct tv_device_list devices = { 1, { "tcpverbs0" } };
	struct ibv_device **list = unusual && TV_CALL_LOADING(list_devices, &devices) ? NULL : calloc(devices.count + 1, sizeof *list);

	for (int i = 0; list && i < devices.count; i++)
		if (!(list[i] = device_at(i, devices.names[i])))
			list = tv_created(list, ENOMEM);
	if (count)
		*count = list ? devices.count : 0;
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

	return TV_CALL_LOADING(device_guid, dev->name, &guid) ? 0 : htobe64(guid);
}

void tv_init_context(struct tv_context *context, struct ibv_device *device, unsigned generation)
{
	struct verbs_context *verbs = &context->verbs;

	verbs->sz = sizeof *verbs;
	verbs->context.device = device;
	verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
	pthread_mutex_init(&verbs->context.mutex, NULL);
	tv_set_query_ops(verbs);
	tv_set_memory_ops(verbs);
	tv_set_cq_ops(verbs);
	tv_set_qp_ops(verbs);
	tv_set_xrc_ops(verbs);
	tv_set_ethernet_ops(verbs);
	tv_set_post_ops(verbs);
	context->generation = generation;
}

TV_EXPORT struct ibv_context *ibv_open_device(struct ibv_device *dev)
{
	struct tv_context *context = calloc(1, sizeof *context);

	if (!context)
		return NULL;
	tv_init_context(context, dev, tv_generation);
	int rc = tv_load() ?: tv_check_room() ?: TV_CALL_AT(tv_generation, open_device, context, dev->name);
	if (!rc && context->checked)
		tv_begin_check(&context->verbs);
	return tv_created(context, rc) ? &context->verbs.context : NULL;
}

TV_EXPORT int ibv_close_device(struct ibv_context *context)
{
	if (tv_inherited(context))
		return tv_close_inherited(context) ? -1 : 0;
	if (TV_CALL(context, close_device, tv_context(context)))
		return -1;
	if (!tv_context(context)->go)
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
