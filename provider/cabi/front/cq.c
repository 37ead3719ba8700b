/* Completion queues, plain and extended. */
#include <stdlib.h>
#include <string.h>

#include "context.h"

enum { BUSY = -1 };

/* Copies up to `room` completions out, by the rule of queue.CompletionRing, or returns BUSY. Each takes `size` bytes of `out`. */
static inline __attribute__((always_inline)) int take(struct tv_completion_ring *ring, void *out, size_t size, uint64_t room)
{
	for (uint64_t head = __atomic_load_n(&ring->head, __ATOMIC_ACQUIRE);;) {
		uint64_t first = head / TV_HEAD_STEP;
		int64_t count = __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE) - first;

		if (TV_UNLIKELY(head % TV_HEAD_STEP))
			return BUSY;
		if (count <= 0)
			return 0;
		uintptr_t word = __atomic_load_n(&ring->entries, __ATOMIC_ACQUIRE), log = word % sizeof(struct tv_cqe);
		const struct tv_cqe *entries = (const struct tv_cqe *)(word - log);
		if ((uint64_t)count > room)
			count = room;
		for (int64_t i = 0; i < count; i++)
			memcpy((char *)out + i * size, &entries[(first + i) & ((1ull << log) - 1)], size);
		if (__atomic_compare_exchange_n(&ring->head, &head, head + count * TV_HEAD_STEP, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
			return count;
	}
}

static inline bool is_empty(const struct tv_completion_ring *ring)
{
	return __atomic_load_n(&ring->head, __ATOMIC_ACQUIRE) == __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE) * TV_HEAD_STEP;
}

/* Only an empty CQ calls the engine, which serves the links. Returns a count, or a negated errno. */
static inline __attribute__((always_inline)) int poll_into(struct tv_cq *cq, void *out, size_t size, int room)
{
	int count = 0;

	if (TV_UNLIKELY(tv_inherited(cq->ibv.context)))
		return -EIO;
	do {
		if (count == BUSY || is_empty(cq->ring) || !room) {
			if (TV_UNLIKELY(count = tv_enter(tv_generation)))
				return -tv_result(count);
			tv_standby.result = room;
			tv_ring(TV_PROGRESS, cq->driver);
			tv_leave();
		}
		count = take(cq->ring, out, size, room);
	} while (TV_UNLIKELY(count == BUSY));
	return count;
}

static __attribute__((noinline)) int poll_many(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	if (TV_UNLIKELY(count < 0 || (!wc && count)))
		return -tv_refuse(cq->context, "ibv_poll_cq", EINVAL, "num_entries is negative, or the array is NULL");
	return poll_into((struct tv_cq *)cq, wc, sizeof *wc, count);
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	return count == 1 && wc ? poll_into((struct tv_cq *)cq, wc, sizeof *wc, 1) : poll_many(cq, count, wc);
}

static int next_poll(struct ibv_cq_ex *ex)
{
	struct tv_cq *cq = (struct tv_cq *)ex;
	int count = poll_into(cq, &cq->current, sizeof cq->current, 1);

	if (count <= 0)
		return -count ?: ENOENT;
	ex->status = cq->current.wc.status;
	ex->wr_id = cq->current.wc.wr_id;
	return 0;
}

static void end_poll(struct ibv_cq_ex *ex)
{
	if (!((struct tv_cq *)ex)->single_threaded)
		pthread_mutex_unlock(&((struct tv_cq *)ex)->polling);
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	if (attr && attr->comp_mask)
		return tv_refuse(ex->context, "ibv_start_poll", EINVAL, "unknown comp_mask");
	if (tv_inherited(ex->context))
		return EIO;
	if (!((struct tv_cq *)ex)->single_threaded)
		pthread_mutex_lock(&((struct tv_cq *)ex)->polling);
	int rc = next_poll(ex);
	if (rc)
		end_poll(ex);
	return rc;
}

#define READERS(X) \
	X(enum ibv_wc_opcode, opcode, wc.opcode) \
	X(uint32_t, vendor_err, wc.vendor_err) \
	X(uint32_t, byte_len, wc.byte_len) \
	X(__be32, imm_data, wc.imm_data) \
	X(uint32_t, qp_num, wc.qp_num) \
	X(uint32_t, src_qp, wc.src_qp) \
	X(unsigned, wc_flags, wc.wc_flags) \
	X(uint32_t, slid, wc.slid) \
	X(uint8_t, sl, wc.sl) \
	X(uint8_t, dlid_path_bits, wc.dlid_path_bits) \
	X(uint16_t, cvlan, vlan) \
	X(uint32_t, flow_tag, flow_tag) \
	X(uint64_t, completion_ts, timestamp) \
	X(uint64_t, completion_wallclock_ns, timestamp)

#define DEFINE_READER(type, name, field) \
	static type read_##name(struct ibv_cq_ex *ex) \
	{ \
		return ((struct tv_cq *)ex)->current.field; \
	}
READERS(DEFINE_READER)

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	struct tv_cq *cq = calloc(1, sizeof *cq);

	if (!cq)
		return NULL;
#define SET_READER(type, name, field) .read_##name = read_##name,
	cq->ibv = (struct ibv_cq_ex){
		.context = context,
		.channel = attr->channel,
		.cq_context = attr->cq_context,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
		.start_poll = start_poll,
		.next_poll = next_poll,
		.end_poll = end_poll,
		READERS(SET_READER)
	};
	pthread_mutex_init(&cq->polling, NULL);
	cq->single_threaded = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS && attr->flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	int rc = tv_may_create(context) ?: attr->channel && tv_inherited(attr->channel->context) ? EIO : 0;
	return tv_created(cq, rc ?: TV_CALL(context, create_cq, tv_context(context), cq, attr));
}

TV_EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
				       struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = size, .cq_context = cq_context, .channel = channel, .comp_vector = vector
	};

	return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

TV_EXPORT int ibv_resize_cq(struct ibv_cq *cq, int size)
{
	return TV_CALL(cq->context, resize_cq, (struct tv_cq *)cq, size);
}

static int modify_cq(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr)
{
	return TV_CALL(cq->context, modify_cq, (struct tv_cq *)cq, attr);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	TV_NOTE_CALLER(cq->context);
	return tv_hot_call(cq->context, solicited_only ? TV_ARM_SOLICITED : TV_ARM_CQ, cq, NULL);
}

TV_EXPORT int ibv_destroy_cq(struct ibv_cq *ibv)
{
	struct tv_cq *cq = (struct tv_cq *)ibv;
	int rc = TV_CALL(ibv->context, destroy_cq, cq);

	if (!rc) {
		tv_await_acks(ibv->context, &ibv->mutex, &ibv->cond, &cq->comp_events, &ibv->comp_events_completed);
		tv_await_acks(ibv->context, &ibv->mutex, &ibv->cond, &cq->async_events, &ibv->async_events_completed);
	}
	return tv_destroyed(cq, rc);
}

void tv_set_cq_ops(struct verbs_context *verbs)
{
	verbs->context.ops.poll_cq = poll_cq;
	verbs->context.ops.req_notify_cq = req_notify_cq;
	verbs->create_cq_ex = create_cq_ex;
	verbs->modify_cq = modify_cq;
}
