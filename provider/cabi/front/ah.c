/* Address handles. */
#include <endian.h>
#include <netinet/ip.h>
#include <stdlib.h>
#include <string.h>

#include "context.h"

TV_EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct tv_ah *ah = calloc(1, sizeof *ah);

	if (!ah)
		return NULL;
	ah->ibv = (struct ibv_ah){ .context = pd->context, .pd = pd };
	return tv_created(ah, tv_may_create(pd->context) ?: TV_CALL(pd->context, create_ah, (struct tv_pd *)pd, ah, attr));
}

TV_EXPORT int ibv_destroy_ah(struct ibv_ah *ah)
{
	return tv_destroyed(ah, TV_CALL(ah->context, destroy_ah, (struct tv_ah *)ah));
}

/* The header is IPv6's, or zeros and then IPv4's. */
static struct ibv_global_route route_back(const struct ibv_grh *grh)
{
	uint32_t word = be32toh(grh->version_tclass_flow);
	struct iphdr ip;

	if (word >> 28 == 6)
		return (struct ibv_global_route){
			.dgid = grh->sgid,
			.flow_label = word & IB_GRH_FLOWLABEL_MASK,
			.hop_limit = grh->hop_limit,
			.traffic_class = (uint8_t)(word >> 20),
		};
	memcpy(&ip, (const char *)(grh + 1) - sizeof ip, sizeof ip);
	struct ibv_global_route route = { .dgid.raw = { [10] = 0xff, 0xff }, .hop_limit = ip.ttl, .traffic_class = ip.tos };
	memcpy(route.dgid.raw + 12, &ip.saddr, sizeof ip.saddr);
	return route;
}

/* Returns the index of the GID that a datagram came to, or if that was a group, of the device's first. */
static uint8_t index_of_destination(struct ibv_context *context, const struct ibv_grh *grh)
{
	union ibv_gid to = grh->dgid;
	uint8_t index = 0;

	if (be32toh(grh->version_tclass_flow) >> 28 != 6) /* an IPv4 header ends with the address too */
		memcpy(&to, (uint8_t[12]){ [10] = 0xff, 0xff }, 12);
	if (!tv_take_over(context))
		TV_CALL(context, find_gid, tv_context(context), &to, &index);
	return index;
}

/* A reply leaves from the GID that the datagram came to. The completion's sl is no service level, but the packet's type. */
TV_EXPORT int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
				  struct ibv_ah_attr *attr)
{
	*attr = (struct ibv_ah_attr){ .dlid = wc->slid, .src_path_bits = wc->dlid_path_bits, .port_num = port };
	if (wc->wc_flags & IBV_WC_GRH) {
		attr->is_global = 1;
		attr->grh = route_back(grh);
		attr->grh.sgid_index = index_of_destination(context, grh);
	}
	return 0;
}

TV_EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port)
{
	struct ibv_ah_attr attr;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}
