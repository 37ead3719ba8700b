/*
 * The ibv_wr_* calls. They build an ordinary chain of struct ibv_send_wr, so that a whole batch
 * costs one call into the engine. The calls return nothing, so the first mistake is kept for
 * ibv_wr_complete.
 */
#include <stdlib.h>
#include <string.h>

#include "front.h"

/* A request, followed by its list, or by one entry and the inline bytes that it names. */
struct slot {
	struct ibv_send_wr wr;
	struct ibv_sge list[];
};

struct tv_batch {
	pthread_mutex_t building; /* held from ibv_wr_start to ibv_wr_complete or ibv_wr_abort */
	struct ibv_qp_cap cap;
	char *slots; /* grows to the largest batch so far */
	size_t slot_size, room, count;
	int error;
	const char *reason;
};

struct tv_batch *tv_new_batch(void)
{
	struct tv_batch *batch = calloc(1, sizeof *batch);

	if (batch)
		pthread_mutex_init(&batch->building, NULL);
	return batch;
}

void tv_free_batch(struct tv_batch *batch)
{
	if (batch)
		free(batch->slots);
	free(batch);
}

static struct tv_batch *batch_of(struct ibv_qp_ex *qp)
{
	return ((struct tv_qp *)qp)->batch;
}

static struct slot *slot_at(struct tv_batch *batch, size_t index)
{
	return (struct slot *)(batch->slots + index * batch->slot_size);
}

static void *spoil(struct tv_batch *batch, int error, const char *reason)
{
	if (!batch->error) {
		batch->error = error;
		batch->reason = reason;
	}
	return NULL;
}

/* Starts a request. Returns NULL once the batch is spoiled. */
static struct ibv_send_wr *add(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode)
{
	struct tv_batch *batch = batch_of(qp);

	if (batch->error)
		return NULL;
	if (batch->count == batch->cap.max_send_wr)
		return spoil(batch, ENOMEM, "the batch is longer than the send queue");
	if (batch->count == batch->room) {
		size_t room = batch->room ? 2 * batch->room : 1;
		char *slots = realloc(batch->slots, room * batch->slot_size);

		if (!slots)
			return spoil(batch, ENOMEM, "out of memory");
		batch->slots = slots;
		batch->room = room;
	}
	struct ibv_send_wr *wr = &slot_at(batch, batch->count++)->wr;
	wr->wr_id = qp->wr_id;
	wr->num_sge = 0;
	wr->opcode = opcode;
	wr->send_flags = qp->wr_flags & ~IBV_SEND_INLINE;
	wr->imm_data = 0;
	memset(&wr->wr, 0, sizeof wr->wr);
	return wr;
}

/* The request that a setter applies to. */
static struct slot *last(struct tv_batch *batch)
{
	if (!batch->count)
		return spoil(batch, EINVAL, "a setter came before any request");
	return batch->error ? NULL : slot_at(batch, batch->count - 1);
}

static void add_keyed(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t immediate_or_key)
{
	struct ibv_send_wr *wr = add(qp, opcode);

	if (wr)
		wr->imm_data = immediate_or_key;
}

static struct ibv_send_wr *add_rdma(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t addr)
{
	struct ibv_send_wr *wr = add(qp, opcode);

	if (wr) {
		wr->wr.rdma.remote_addr = addr;
		wr->wr.rdma.rkey = rkey;
	}
	return wr;
}

static void add_atomic(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t addr,
		       uint64_t compare_add, uint64_t swap)
{
	struct ibv_send_wr *wr = add(qp, opcode);

	if (wr)
		wr->wr.atomic = (__typeof__(wr->wr.atomic)){ addr, compare_add, swap, rkey };
}

static void wr_send(struct ibv_qp_ex *qp)
{
	add(qp, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
	add_keyed(qp, IBV_WR_SEND_WITH_IMM, immediate);
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add_keyed(qp, IBV_WR_SEND_WITH_INV, rkey);
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add_keyed(qp, IBV_WR_LOCAL_INV, rkey);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	add_rdma(qp, IBV_WR_RDMA_READ, rkey, addr);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	add_rdma(qp, IBV_WR_RDMA_WRITE, rkey, addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, __be32 immediate)
{
	struct ibv_send_wr *wr = add_rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr);

	if (wr)
		wr->imm_data = immediate;
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare, uint64_t swap)
{
	add_atomic(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, addr, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t amount)
{
	add_atomic(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, addr, amount, 0);
}

/* The eight bytes travel as inline data, whatever the QP's limit for that. */
static void wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, const void *value)
{
	struct slot *slot = (struct slot *)add_rdma(qp, IBV_WR_ATOMIC_WRITE, rkey, addr);

	if (slot) {
		memcpy(slot->list + 1, value, sizeof(uint64_t));
		slot->list[0] = (struct ibv_sge){ .length = sizeof(uint64_t) };
		slot->wr.num_sge = 1;
		slot->wr.send_flags |= IBV_SEND_INLINE;
	}
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	struct ibv_send_wr *wr = add(qp, IBV_WR_BIND_MW);

	if (wr)
		wr->bind_mw = (__typeof__(wr->bind_mw)){ mw, rkey, *info };
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct slot *slot = last(batch_of(qp));

	if (slot)
		slot->wr.wr.ud = (__typeof__(slot->wr.wr.ud)){ ah, qpn, qkey };
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	struct tv_batch *batch = batch_of(qp);
	struct slot *slot = last(batch);

	if (count > batch->cap.max_send_sge) {
		spoil(batch, EINVAL, "a list is longer than max_send_sge");
	} else if (slot) {
		for (size_t i = 0; i < count; i++)
			slot->list[i] = list[i];
		slot->wr.num_sge = count;
		slot->wr.send_flags &= ~IBV_SEND_INLINE;
	}
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
	wr_set_sge_list(qp, 1, &(struct ibv_sge){ addr, length, lkey });
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list)
{
	struct tv_batch *batch = batch_of(qp);
	struct slot *slot = last(batch);
	uint32_t length = 0;

	if (!slot)
		return;
	for (size_t i = 0; i < count; i++) {
		if (list[i].length > batch->cap.max_inline_data - length) {
			spoil(batch, EINVAL, "inline data is longer than max_inline_data");
			return;
		}
		if (list[i].length)
			memcpy((char *)(slot->list + 1) + length, list[i].addr, list[i].length);
		length += list[i].length;
	}
	slot->list[0] = (struct ibv_sge){ .length = length };
	slot->wr.num_sge = 1;
	slot->wr.send_flags |= IBV_SEND_INLINE;
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *addr, size_t length)
{
	wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){ addr, length });
}

static void wr_start(struct ibv_qp_ex *qp)
{
	struct tv_batch *batch = batch_of(qp);

	if (tv_inherited(qp->qp_base.context))
		pthread_mutex_init(&batch->building, NULL);
	pthread_mutex_lock(&batch->building);
	batch->count = 0;
	batch->error = 0;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	pthread_mutex_unlock(&batch_of(qp)->building);
}

/* Slots move as the batch grows, so their pointers are set last. */
static struct ibv_send_wr *chain(struct tv_batch *batch)
{
	struct ibv_send_wr *next = NULL;

	for (size_t i = batch->count; i--;) {
		struct slot *slot = slot_at(batch, i);

		slot->wr.next = next;
		slot->wr.sg_list = slot->list;
		if (slot->wr.send_flags & IBV_SEND_INLINE)
			slot->list[0].addr = (uintptr_t)(slot->list + 1);
		next = &slot->wr;
	}
	return next;
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	struct ibv_context *context = qp->qp_base.context;
	struct tv_batch *batch = batch_of(qp);
	int rc = batch->error ? tv_refuse(context, "ibv_wr_complete", batch->error, batch->reason) :
				TV_CALL(context, post_batch, (struct tv_qp *)qp, chain(batch));

	pthread_mutex_unlock(&batch->building);
	return rc;
}

void tv_use_batch(struct tv_qp *qp)
{
	const struct ibv_qp_cap *cap = &qp->cap;
	/* Inline data takes one entry, then its own length rounded up, or an atomic write's word. */
	size_t entries = 2 + cap->max_inline_data / sizeof(struct ibv_sge);

	if (entries < cap->max_send_sge)
		entries = cap->max_send_sge;
	qp->batch->cap = *cap;
	qp->batch->slot_size = sizeof(struct slot) + entries * sizeof(struct ibv_sge);

#define SET(op) qp->ibv.op = op
	SET(wr_start), SET(wr_complete), SET(wr_abort);
	SET(wr_send), SET(wr_send_imm), SET(wr_send_inv), SET(wr_local_inv), SET(wr_bind_mw);
	SET(wr_rdma_read), SET(wr_rdma_write), SET(wr_rdma_write_imm);
	SET(wr_atomic_cmp_swp), SET(wr_atomic_fetch_add), SET(wr_atomic_write);
	SET(wr_set_ud_addr), SET(wr_set_sge), SET(wr_set_sge_list), SET(wr_set_inline_data), SET(wr_set_inline_data_list);
}
