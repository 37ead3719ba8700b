/* What the C front and the Go engine share: the objects, and the calls from one to the other. */
#ifndef TV_ABI_H
#define TV_ABI_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

#include "rings.h"

/*
 * Each object starts with the struct that the program sees. The front allocates it and fills in
 * the links between objects; the engine fills in the rest. `go` points to a pinned Go object that
 * C never looks into, so a call finds its object with one load.
 */

enum { TV_MAX_DEVICES = 64 };

struct tv_device_list {
	int count;
	char names[TV_MAX_DEVICES][IBV_SYSFS_NAME_MAX];
};

struct tv_context {
	/* Newer headers add operations in front of verbs_context, and check sz before using them. */
	struct verbs_context verbs;
	void *go;
	unsigned generation; /* of the engine that made it; see tv_generation */
	bool checked;
};

struct tv_pd {
	struct ibv_pd ibv;
	void *go;
};

struct tv_mr {
	struct ibv_mr ibv;
	void *go;
};

struct tv_dm {
	struct ibv_dm ibv;
	void *go;
};

struct tv_mw {
	struct ibv_mw ibv;
	void *go;
};

struct tv_ah {
	struct ibv_ah ibv;
	void *go;
	struct tv_destination destination;
};

struct tv_xrcd {
	struct ibv_xrcd ibv;
	void *go;
};

struct tv_channel {
	struct ibv_comp_channel ibv;
	void *go;
};

/* The poster's side of a work queue. */
struct tv_queue {
	struct tv_work_ring *ring;
	void *doorbell; /* the argument of the engine's call that rings it */
	int busy;	/* a poster holds it */
};

/* The requests since ibv_wr_start. */
struct tv_batch {
	uint64_t tail;
	struct tv_send_wqe *last;
	int mistake, error;
	bool lacks_address;
};

/* The `events` counts are of events handed to the program. The context's mutex guards them. */

struct tv_cq {
	struct ibv_cq_ex ibv; /* starts like struct ibv_cq */
	void *go;
	uint32_t comp_events, async_events;
	pthread_mutex_t polling; /* held from ibv_start_poll to ibv_end_poll */
	bool single_threaded; /* and so needs no such lock */
	struct tv_cqe current;
	struct tv_completion_ring *ring;
	void *driver; /* the argument of progress */
};

struct tv_srq {
	struct ibv_srq ibv;
	void *go;
	uint32_t events, number;
	struct tv_queue receives;
};

struct tv_qp {
	struct ibv_qp_ex ibv; /* starts with struct ibv_qp */
	void *newer_ops[4];   /* where newer headers add to struct ibv_qp_ex */
	void *go;
	struct ibv_qp_cap cap;
	int signal_all;
	uint32_t events;
	struct tv_queue sends, receives;	      /* receives has no ring if there is an SRQ */
	const struct tv_completion_ring *completions; /* of the send CQ */
	struct tv_batch batch;
	struct tv_send_wqe nowhere; /* takes the requests of a spoiled batch */
};

struct tv_wq {
	struct ibv_wq ibv;
	void *go;
	uint32_t events;
	struct tv_queue receives;
};

struct tv_wq_table {
	struct ibv_rwq_ind_table ibv;
	void *go;
};

struct tv_flow {
	struct ibv_flow ibv;
	void *go;
};

struct tv_counters {
	struct ibv_counters ibv;
	void *go;
};

/* A mem.Summary. */
enum { TV_GRANULE_BITS = 16, TV_GRANULES = 1 << 18 };
struct tv_registered {
	uint64_t serial, live;
	uint32_t counts[TV_GRANULES];
};

/* A mem.Call. The engine hears of it before it is made, after it has returned, or both. */
struct tv_loss {
	struct tv_loss *next;
	uint64_t serial;
	uintptr_t number, args[5];
	int64_t result;
	uintptr_t handle; /* set by the engine if it must hear again */
	uint32_t returned;
	uint32_t done; /* a futex */
};

/* Requests from threads that must not enter Go. See front/mailbox.c. */
struct tv_mailbox {
	uint32_t bell;		  /* a futex that counts the requests */
	uint32_t flushes, flushed; /* how many were asked for; and, in a futex, made */
	uint32_t ending;	  /* the process will not outlive the next flush */
	struct tv_loss *losses;
	struct tv_registered registered;
};

/* Where the front finds the table of the descriptors that the engine holds. */
struct tv_descriptors {
	unsigned char *bits;
	size_t count;
};

/* The calls of the data path. Each takes up to two pointers, and gives 0 or an errno. */
enum tv_hot_call { TV_PROGRESS, TV_RING_SEND, TV_RING_RECV, TV_RING_SRQ, TV_ARM_CQ, TV_ARM_SOLICITED, TV_SPIN_CHANNEL, TV_TAKE_CQ_EVENT, TV_NOTE_STACK, TV_LEAVE };

/* A check.Stack has room for so many return addresses. */
enum { TV_STACK = 16 };

/* A standby.Thread. */
struct tv_standby {
	uintptr_t program, engine, switcher;
	void *argument, *second;
	uint32_t call;
	int32_t result;
};

/*
 * X(name, parameters) for each other call. The engine exports it as tv_go_NAME. It returns 0 or an
 * errno. None blocks on a peer.
 */
#define TV_CALLS(X) \
	X(stand_by, (struct tv_standby *)) \
	X(attach, (void)) \
	X(start, (struct tv_mailbox *, struct tv_descriptors *)) \
	X(refuse, (struct tv_context *, char *verb, int code, char *reason)) \
	X(note_full, (struct tv_qp *)) \
	X(list_devices, (struct tv_device_list *)) \
	X(device_guid, (char *name, uint64_t *)) \
	X(open_device, (struct tv_context *, char *name)) \
	X(close_device, (struct tv_context *)) \
	X(query_device, (struct tv_context *, struct ibv_device_attr_ex *)) \
	X(query_port, (struct tv_context *, uint32_t port, struct ibv_port_attr *, uint64_t *mbps)) \
	X(query_gid, (struct tv_context *, uint32_t port, uint32_t index, struct ibv_gid_entry *)) \
	X(find_gid, (struct tv_context *, union ibv_gid *, uint8_t *index)) \
	X(query_pkey, (struct tv_context *, uint32_t port, int index, uint16_t *)) \
	X(query_clock, (struct tv_context *, uint64_t *)) \
	X(take_async_event, (struct tv_context *, struct ibv_async_event *)) \
	X(alloc_pd, (struct tv_context *, struct tv_pd *)) \
	X(alloc_parent_domain, (struct tv_pd *of, struct tv_pd *)) \
	X(dealloc_pd, (struct tv_pd *)) \
	X(reg_mr, (struct tv_pd *, struct tv_mr *, uint64_t iova, unsigned access)) \
	X(rereg_mr, (struct tv_mr *, int flags, struct tv_pd *, uintptr_t addr, size_t length, unsigned access)) \
	X(alloc_null_mr, (struct tv_pd *, struct tv_mr *)) \
	X(reg_dmabuf_mr, (struct tv_pd *, struct tv_mr *, int fd, uint64_t iova, unsigned access)) \
	X(alloc_dm, (struct tv_context *, struct tv_dm *, struct ibv_alloc_dm_attr *)) \
	X(copy_dm, (struct tv_dm *, uint64_t offset, void *host, size_t length, int writes)) \
	X(reg_dm_mr, (struct tv_pd *, struct tv_mr *, struct tv_dm *, uint64_t offset, unsigned access)) \
	X(free_dm, (struct tv_dm *)) \
	X(dereg_mr, (struct tv_mr *)) \
	X(advise_mr, (struct tv_pd *, uint32_t advice, uint32_t flags, struct ibv_sge *, uint32_t count)) \
	X(alloc_mw, (struct tv_pd *, struct tv_mw *)) \
	X(dealloc_mw, (struct tv_mw *)) \
	X(create_ah, (struct tv_pd *, struct tv_ah *, struct ibv_ah_attr *)) \
	X(destroy_ah, (struct tv_ah *)) \
	X(create_channel, (struct tv_context *, struct tv_channel *)) \
	X(destroy_channel, (struct tv_channel *)) \
	X(create_cq, (struct tv_context *, struct tv_cq *, struct ibv_cq_init_attr_ex *)) \
	X(resize_cq, (struct tv_cq *, int size)) \
	X(modify_cq, (struct tv_cq *, struct ibv_modify_cq_attr *)) \
	X(destroy_cq, (struct tv_cq *)) \
	X(create_srq, (struct tv_pd *, struct tv_srq *, struct ibv_srq_attr *)) \
	X(modify_srq, (struct tv_srq *, struct ibv_srq_attr *, int mask)) \
	X(query_srq, (struct tv_srq *, struct ibv_srq_attr *)) \
	X(destroy_srq, (struct tv_srq *)) \
	X(create_qp, (struct tv_context *, struct tv_qp *, struct ibv_qp_init_attr_ex *)) \
	X(open_xrcd, (struct tv_context *, struct tv_xrcd *, struct ibv_xrcd_init_attr *)) \
	X(close_xrcd, (struct ibv_xrcd *)) \
	X(create_xrc_srq, (struct tv_srq *, struct ibv_srq_init_attr_ex *)) \
	X(xrc_qp, (struct ibv_xrcd *, struct tv_qp *, uint32_t *qpn)) \
	X(modify_qp, (struct tv_qp *, struct ibv_qp_attr *, int mask)) \
	X(limit_rate, (struct tv_qp *, struct ibv_qp_rate_limit_attr *)) \
	X(query_qp, (struct tv_qp *, struct ibv_qp_attr *)) \
	X(destroy_qp, (struct tv_qp *)) \
	X(attach_mcast, (struct tv_qp *, union ibv_gid *)) \
	X(detach_mcast, (struct tv_qp *, union ibv_gid *)) \
	X(create_flow, (struct tv_qp *, struct tv_flow *, struct ibv_flow_attr *)) \
	X(destroy_flow, (struct tv_flow *)) \
	X(create_counters, (struct tv_context *, struct tv_counters *, struct ibv_counters_init_attr *)) \
	X(attach_counter, (struct tv_counters *, struct ibv_counter_attach_attr *, struct ibv_flow *)) \
	X(read_counters, (struct tv_counters *, uint64_t *values, uint32_t count, uint32_t flags)) \
	X(destroy_counters, (struct tv_counters *)) \
	X(create_wq, (struct tv_context *, struct tv_wq *, struct ibv_wq_init_attr *)) \
	X(modify_wq, (struct tv_wq *, struct ibv_wq_attr *)) \
	X(destroy_wq, (struct tv_wq *)) \
	X(create_table, (struct tv_context *, struct tv_wq_table *, struct ibv_rwq_ind_table_init_attr *)) \
	X(destroy_table, (struct tv_wq_table *)) \
	X(cm_open, (int *fd)) \
	X(cm_write, (int fd, void *command, size_t size)) \
	X(cm_close, (int fd)) \
	X(describe_devices, (char *path, char *folder, size_t room))

/* Declared here so that the compiler checks the engine's exports against the list. */
#define TV_DECLARE(name, parameters) int tv_go_##name parameters;
TV_CALLS(TV_DECLARE)

#endif
