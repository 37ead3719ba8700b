/* Questions about the device and its port. */
#include <endian.h>
#include <string.h>

#include "context.h"

#undef ibv_query_port

#define QUERY(context, ...) (tv_take_over(context) ?: TV_CALL(context, __VA_ARGS__))

/* The program's header decides the size of the struct. Fields that we do not know are zero. */
static void copy_sized(void *to, size_t to_size, const void *from, size_t from_size)
{
	memset(to, 0, to_size);
	memcpy(to, from, to_size < from_size ? to_size : from_size);
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	struct ibv_device_attr_ex full = { 0 };

	if ((input && input->comp_mask) || size < sizeof full.orig_attr)
		return tv_refuse(context, "ibv_query_device_ex", EINVAL, "unknown comp_mask, or too short a struct");
	int rc = QUERY(context, query_device, tv_context(context), &full);
	if (!rc)
		copy_sized(attr, size, &full, sizeof full);
	return rc;
}

TV_EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)attr, sizeof *attr);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size)
{
	struct ibv_port_attr full = { 0 };
	uint64_t mbps;
	int rc = QUERY(context, query_port, tv_context(context), port, &full, &mbps);

	if (!rc)
		copy_sized(attr, size, &full, sizeof full);
	return rc;
}

/* The exported name takes the struct as it was before port_cap_flags2. */
TV_EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	return query_port(context, port, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* The speed is in units of 100 Mbit/s. */
TV_EXPORT int ibv_query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed)
{
	struct ibv_port_attr attr;
	uint64_t mbps;
	int rc = QUERY(context, query_port, tv_context(context), port, &attr, &mbps);

	if (!rc)
		*speed = mbps / 100;
	return rc;
}

TV_EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
				struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
	struct ibv_gid_entry full = { 0 };

	if (flags || size < sizeof full)
		return tv_refuse(context, "ibv_query_gid_ex", EINVAL, "unknown flags, or too short a struct");
	int rc = QUERY(context, query_gid, tv_context(context), port, index, &full);
	if (!rc)
		copy_sized(entry, size, &full, sizeof full);
	return rc;
}

TV_EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
				       uint32_t flags, size_t size)
{
	struct ibv_gid_entry entry;
	struct ibv_port_attr port;
	size_t count = 0;

	if (flags || size < sizeof entry)
		return -tv_refuse(context, "ibv_query_gid_table", EINVAL, "unknown flags, or too short a struct");
	int rc = query_port(context, 1, &port, sizeof port);
	if (rc)
		return -rc;
	for (int index = 0; index < port.gid_tbl_len; index++) {
		if ((rc = QUERY(context, query_gid, tv_context(context), 1, index, &entry)) == ENODATA)
			continue;
		if (rc || count == room)
			return -(rc ?: tv_refuse(context, "ibv_query_gid_table", EINVAL, "no room for every entry"));
		copy_sized((char *)entries + size * count++, size, &entry, sizeof entry);
	}
	return count;
}

/* The older calls give an empty entry as zeros. */
static int query_gid_or_zero(struct ibv_context *context, uint8_t port, unsigned index, struct ibv_gid_entry *entry)
{
	*entry = (struct ibv_gid_entry){ 0 };
	int rc = QUERY(context, query_gid, tv_context(context), port, index, entry);
	return rc == ENODATA ? 0 : rc;
}

TV_EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry;

	if (query_gid_or_zero(context, port, index, &entry))
		return -1;
	*gid = entry.gid;
	return 0;
}

/* A private name that ibv_devinfo uses. Its type is 1 for RoCE v2 and 0 for the others. */
TV_EXPORT int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
	struct ibv_gid_entry entry;

	if (query_gid_or_zero(context, port, index, &entry))
		return -1;
	*type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
	return 0;
}

TV_EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	uint16_t key;

	if (QUERY(context, query_pkey, tv_context(context), port, index, &key))
		return -1;
	*pkey = htobe16(key);
	return 0;
}

TV_EXPORT int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	__be16 key;

	for (int index = 0; !ibv_query_pkey(context, port, index, &key); index++)
		if (key == pkey)
			return index;
	return -1;
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	uint64_t ticks;

	if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
		return tv_refuse(context, "ibv_query_rt_values_ex", EINVAL, "unknown comp_mask");
	int rc = QUERY(context, query_clock, tv_context(context), &ticks);
	/* As on hardware, all the ticks go in tv_nsec: programs compare it with completion timestamps. */
	if (!rc && values->comp_mask)
		values->raw_clock = (struct timespec){ .tv_nsec = ticks };
	return rc;
}

void tv_set_query_ops(struct verbs_context *verbs)
{
	verbs->context.ops._compat_query_device = ibv_query_device;
	verbs->context.ops._compat_query_port = ibv_query_port;
	verbs->query_device_ex = query_device_ex;
	verbs->query_port = query_port;
	verbs->query_rt_values = query_rt_values;
}
