/* The queues that the front and the engine share. Package queue has the same layouts, and their rules. */
#ifndef TV_RINGS_H
#define TV_RINGS_H

#include <infiniband/verbs.h>
#include <stdint.h>

struct tv_work_ring {
	uint64_t tail, quiet, head;
	uintptr_t entries;
	uint64_t mask;
	uint32_t stride, depth, max_sge, max_inline, takes, max_header;
};

struct tv_destination {
	uint8_t gid[16];
	uint32_t qpn, qkey;
	uint8_t traffic_class, sl, sgid_index, handle;
};

struct tv_binding {
	uint32_t window_key, new_key, region_key;
	uint64_t addr, length;
	uint32_t access;
};

/* Its list, its inline data or its binding follows it. */
struct tv_send_wqe {
	uint64_t id, freed_at;
	union {
		struct {
			uint64_t addr, value, compare;
			uint32_t key, imm;
		};
		struct tv_destination destination;
	};
	uint64_t total;
	uint8_t opcode, flags, count;
};

struct tv_recv_wqe {
	uint64_t id, count;
	struct ibv_sge list[];
};

struct tv_cqe {
	struct ibv_wc wc;
	uint64_t timestamp; /* on the device's clock, which counts nanoseconds since 1970 */
	uint32_t flow_tag;
	uint16_t vlan;
};

struct tv_completion_ring {
	uint64_t head, tail;
	uintptr_t entries;
};

enum { TV_HEAD_STEP = 2 };

#endif
