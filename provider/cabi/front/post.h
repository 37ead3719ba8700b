/* Writing to the work queues. The engine decides what they take, and the front refuses the rest at once. */
#ifndef TV_POST_H
#define TV_POST_H

#include <string.h>

#include "front.h"

void tv_await_queue(struct tv_queue *queue);

/* Posters hold a queue for nanoseconds, so they spin for it. Inside tv_enter, no handler can post or jump away meanwhile. */
static inline void tv_lock_queue(struct tv_queue *queue)
{
	if (TV_UNLIKELY(__atomic_exchange_n(&queue->busy, 1, __ATOMIC_ACQUIRE)))
		tv_await_queue(queue);
}

static inline void tv_unlock_queue(struct tv_queue *queue)
{
	__atomic_store_n(&queue->busy, 0, __ATOMIC_RELEASE);
}

/* Posts the entries before tail, unlocks the queue, and returns whether to ring its doorbell. */
static inline bool tv_publish(struct tv_queue *queue, uint64_t tail)
{
	struct tv_work_ring *ring = queue->ring;
	bool rings = tail != ring->tail;

	if (rings && tail > __atomic_load_n(&ring->quiet, __ATOMIC_RELAXED)) {
		__atomic_store_n(&ring->tail, tail, __ATOMIC_RELEASE);
	} else if (rings) { /* only a silent post needs the fence */
		__atomic_store_n(&ring->tail, tail, __ATOMIC_SEQ_CST);
		rings = tail > __atomic_load_n(&ring->quiet, __ATOMIC_SEQ_CST);
	}
	tv_unlock_queue(queue);
	return rings;
}

static inline void *tv_entry_at(const struct tv_work_ring *ring, uint64_t position)
{
	return (void *)(ring->entries + (position & ring->mask) * ring->stride);
}

/* Why a post is refused. */
enum tv_mistake {
	TV_NO_MISTAKE,
	TV_SEND_STATE,
	TV_RECV_STATE,
	TV_HAS_SRQ,
	TV_OPCODE,
	TV_FLAGS,
	TV_BAD_LIST,
	TV_LONG_LIST,
	TV_LONG_INLINE,
	TV_NULL_INLINE,
	TV_INLINE_RESULT,
	TV_NO_AH,
	TV_ATOMIC_WRITE,
	TV_PLAIN_FLUSH,
	TV_WINDOW_TYPE,
	TV_TSO_HEADER,
	TV_NO_REQUEST,
	TV_SEND_FULL,
	TV_RECV_FULL,
};

/* Logs the mistake, and returns its errno. */
int tv_refuse_send(struct tv_qp *qp, const char *verb, enum tv_mistake mistake);

/* Whether the send queue would take such a request at a position. */
static inline enum tv_mistake tv_check_send(const struct tv_qp *qp, uint64_t position, unsigned opcode, unsigned flags)
{
	const struct tv_work_ring *ring = qp->sends.ring;
	const struct tv_send_wqe *previous = tv_entry_at(ring, position - ring->depth);
	uint32_t takes = __atomic_load_n(&ring->takes, __ATOMIC_RELAXED);

	if (TV_UNLIKELY(opcode >= 32 || !(takes >> opcode & 1)))
		return takes ? TV_OPCODE : TV_SEND_STATE;
	if (TV_UNLIKELY(flags >= IBV_SEND_IP_CSUM) && (flags >= 2 * IBV_SEND_IP_CSUM || qp->ibv.qp_base.qp_type != IBV_QPT_RAW_PACKET))
		return TV_FLAGS;
	if (TV_UNLIKELY(__atomic_load_n(&previous->freed_at, __ATOMIC_ACQUIRE) > __atomic_load_n(&qp->completions->head, __ATOMIC_RELAXED)))
		return TV_SEND_FULL;
	return TV_NO_MISTAKE;
}

/* Starts a request with no data, in a slot that tv_check_send has passed. */
static inline void tv_begin_send(struct tv_send_wqe *wqe, uint64_t id, unsigned opcode, unsigned flags)
{
	wqe->id = id;
	wqe->opcode = opcode;
	wqe->flags = flags & ~IBV_SEND_INLINE;
	wqe->total = wqe->count = 0;
}

static inline enum tv_mistake tv_set_list(const struct tv_work_ring *ring, struct tv_send_wqe *wqe, const struct ibv_sge *list, size_t count)
{
	struct ibv_sge *copy = (struct ibv_sge *)(wqe + 1);
	uint64_t total = 0;

	if (TV_UNLIKELY(count > ring->max_sge))
		return TV_LONG_LIST;
	for (size_t i = 0; i < count; i++)
		total += (copy[i] = list[i]).length;
	wqe->total = total;
	wqe->count = count;
	return TV_NO_MISTAKE;
}

/* Adds to the inline data of a request that has no list. */
static inline enum tv_mistake tv_add_inline(const struct tv_work_ring *ring, struct tv_send_wqe *wqe, const void *data, size_t length)
{
	if (TV_UNLIKELY(length > ring->max_inline - wqe->total))
		return TV_LONG_INLINE;
	if (TV_UNLIKELY(!length || !data))
		return length ? TV_NULL_INLINE : TV_NO_MISTAKE;
	memcpy((char *)(wqe + 1) + wqe->total, data, length);
	wqe->total += length;
	return TV_NO_MISTAKE;
}

static inline enum tv_mistake tv_set_destination(struct tv_send_wqe *wqe, const struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	if (TV_UNLIKELY(!ah))
		return TV_NO_AH;
	wqe->destination = ((const struct tv_ah *)ah)->destination;
	wqe->destination.qpn = qpn;
	wqe->destination.qkey = qkey;
	return TV_NO_MISTAKE;
}

/* See Send.Header. */
static inline enum tv_mistake tv_set_header(const struct tv_work_ring *ring, struct tv_send_wqe *wqe, const void *header, uint16_t size, uint16_t mss)
{
	if (!header || size > ring->max_header)
		return TV_TSO_HEADER;
	memcpy((char *)wqe + ring->stride - size, header, size);
	wqe->imm = size;
	wqe->key = mss;
	return TV_NO_MISTAKE;
}

/* IBV_WR_FLUSH, which is newer than the oldest header that we build with. */
enum { TV_WR_FLUSH = 14 };

/* See SendWQE.SRQN. */
static inline void tv_set_srq(struct tv_send_wqe *wqe, uint32_t number)
{
	if (wqe->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wqe->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wqe->imm = number;
	else
		wqe->compare = number;
}

/* The window must be of the given type. Its new key ends like tag. */
enum tv_mistake tv_set_binding(struct tv_send_wqe *wqe, const struct ibv_mw *mw, enum ibv_mw_type type, uint32_t tag,
			       const struct ibv_mw_bind_info *info);

#endif
