/* Names and numbers for the header's enums. Scripts match these texts, so they are libibverbs' own. */
#include "front.h"

#define COUNT(table) (sizeof(table) / sizeof *(table))
#define NAME(table, value) ((size_t)(value) < COUNT(table) && (table)[value] ? (table)[value] : "unknown")

TV_EXPORT const char *ibv_node_type_str(enum ibv_node_type type)
{
	static const char *const names[] = {
		NULL, "InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router", "iWARP NIC", "usNIC",
		"usNIC UDP", "unspecified",
	};
	return NAME(names, type);
}

TV_EXPORT const char *ibv_port_state_str(enum ibv_port_state state)
{
	static const char *const names[] = { "no state change (NOP)", "down", "init", "armed", "active", "active defer" };
	return NAME(names, state);
}

TV_EXPORT const char *ibv_event_type_str(enum ibv_event_type type)
{
	static const char *const names[] = {
		"CQ error", "local work queue catastrophic error", "invalid request local work queue error",
		"local access violation work queue error", "communication established", "send queue drained",
		"path migrated", "path migration request error", "local catastrophic error", "port active",
		"port error", "LID change", "P_Key change", "SM change", "SRQ catastrophic error",
		"SRQ limit reached", "last WQE reached", "client reregistration", "GID table change", "WQ fatal",
	};
	return NAME(names, type);
}

TV_EXPORT const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	static const char *const names[] = {
		"success", "local length error", "local QP operation error", "local EE context operation error",
		"local protection error", "Work Request Flushed Error", "memory management operation error",
		"bad response error", "local access error", "remote invalid request error", "remote access error",
		"remote operation error", "transport retry counter exceeded", "RNR retry counter exceeded",
		"local RDD violation error", "remote invalid RD request", "aborted error",
		"invalid EE context number", "invalid EE context state", "fatal error", "response timeout error",
		"general error", "TM error", "TM software rendezvous",
	};
	return NAME(names, status);
}

TV_EXPORT const char *ibv_wr_opcode_str(enum ibv_wr_opcode opcode)
{
	static const char *const names[] = {
		"rdma-write", "rdma-write-with-imm", "send", "send-with-imm", "rdma-read", "atomic-cmp-and-swp",
		"atomic-fetch-and-add", "local-inv", "bind-mw", "send-with-inv", "tso", "driver1", NULL, NULL,
		"flush", "atomic-write",
	};
	return NAME(names, opcode);
}

/* Each rate in Mbit/s, and as a multiple of 2.5 Gbit/s where libibverbs gives it one. */
static const struct {
	int mbps, multiple;
} rates[] = {
	[IBV_RATE_2_5_GBPS] = { 2500, 1 },	 [IBV_RATE_5_GBPS] = { 5000, 2 },
	[IBV_RATE_10_GBPS] = { 10000, 4 },	 [IBV_RATE_14_GBPS] = { 14062, 0 },
	[IBV_RATE_20_GBPS] = { 20000, 8 },	 [IBV_RATE_25_GBPS] = { 25781, 0 },
	[IBV_RATE_28_GBPS] = { 28125, 11 },	 [IBV_RATE_30_GBPS] = { 30000, 12 },
	[IBV_RATE_40_GBPS] = { 40000, 16 },	 [IBV_RATE_50_GBPS] = { 53125, 20 },
	[IBV_RATE_56_GBPS] = { 56250, 0 },	 [IBV_RATE_60_GBPS] = { 60000, 24 },
	[IBV_RATE_80_GBPS] = { 80000, 32 },	 [IBV_RATE_100_GBPS] = { 103125, 0 },
	[IBV_RATE_112_GBPS] = { 112500, 0 },	 [IBV_RATE_120_GBPS] = { 120000, 48 },
	[IBV_RATE_168_GBPS] = { 168750, 0 },	 [IBV_RATE_200_GBPS] = { 206250, 0 },
	[IBV_RATE_300_GBPS] = { 309375, 0 },	 [IBV_RATE_400_GBPS] = { 425000, 160 },
	[IBV_RATE_600_GBPS] = { 637500, 240 },	 [IBV_RATE_800_GBPS] = { 850000, 320 },
	[IBV_RATE_1200_GBPS] = { 1275000, 480 },
};

TV_EXPORT int ibv_rate_to_mbps(enum ibv_rate rate)
{
	return (size_t)rate < COUNT(rates) && rates[rate].mbps ? rates[rate].mbps : -1;
}

TV_EXPORT int ibv_rate_to_mult(enum ibv_rate rate)
{
	return (size_t)rate < COUNT(rates) && rates[rate].multiple ? rates[rate].multiple : -1;
}

TV_EXPORT enum ibv_rate mbps_to_ibv_rate(int mbps)
{
	for (size_t rate = 0; rate < COUNT(rates); rate++)
		if (rates[rate].mbps == mbps)
			return rate;
	return IBV_RATE_MAX;
}

TV_EXPORT enum ibv_rate mult_to_ibv_rate(int multiple)
{
	for (size_t rate = 0; rate < COUNT(rates); rate++)
		if (rates[rate].multiple == multiple)
			return rate;
	return IBV_RATE_MAX;
}
