/*
 * The ibv_wr_* calls. They write to the send queue past its tail, and ibv_wr_complete posts all of
 * that or none. The calls return nothing, so the first mistake is kept until then.
 */
#include <endian.h>

#include "post.h"

static struct tv_qp *of(struct ibv_qp_ex *qp)
{
	return (struct tv_qp *)qp;
}

/* Returns 0, or the errno of a post that could not ring its doorbell: the engine is the parent's, or a handler has interrupted it. */
static int may_post(struct ibv_context *context)
{
	return TV_UNLIKELY(tv_inherited(context)) ? EIO : TV_UNLIKELY(tv_place == TV_IN_GO) ? EDEADLK : 0;
}

static bool fine(struct tv_batch *batch, enum tv_mistake mistake)
{
	batch->mistake = batch->mistake ?: (int)mistake;
	return !batch->mistake && !batch->error;
}

/* Starts a request. Once the batch is spoiled, it returns one that goes nowhere. */
static struct tv_send_wqe *add(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode)
{
	struct tv_qp *qp = of(ex);
	struct tv_batch *batch = &qp->batch;

	if (!fine(batch, batch->lacks_address ? TV_NO_AH : TV_NO_MISTAKE) || !fine(batch, tv_check_send(qp, batch->tail, opcode, ex->wr_flags)))
		return &qp->nowhere;
	batch->lacks_address = ex->qp_base.qp_type == IBV_QPT_UD;
	batch->last = tv_entry_at(qp->sends.ring, batch->tail++);
	tv_begin_send(batch->last, ex->wr_id, opcode, ex->wr_flags);
	batch->last->freed_at = UINT64_MAX;
	tv_set_srq(batch->last, 0); /* no SRQ has that number */
	return batch->last;
}

/* The request that a setter applies to, or NULL. */
static struct tv_send_wqe *last(struct ibv_qp_ex *qp)
{
	struct tv_batch *batch = &of(qp)->batch;

	return fine(batch, batch->last ? TV_NO_MISTAKE : TV_NO_REQUEST) ? batch->last : NULL;
}

static struct tv_send_wqe *add_remote(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t addr)
{
	struct tv_send_wqe *wqe = add(qp, opcode);

	wqe->key = rkey;
	wqe->addr = addr;
	return wqe;
}

static void wr_send(struct ibv_qp_ex *qp)
{
	add(qp, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
	add(qp, IBV_WR_SEND_WITH_IMM)->imm = be32toh(immediate);
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add(qp, IBV_WR_SEND_WITH_INV)->key = rkey;
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add(qp, IBV_WR_LOCAL_INV)->key = rkey;
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	add_remote(qp, IBV_WR_RDMA_READ, rkey, addr);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	add_remote(qp, IBV_WR_RDMA_WRITE, rkey, addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, __be32 immediate)
{
	add_remote(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr)->imm = be32toh(immediate);
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare, uint64_t swap)
{
	struct tv_send_wqe *wqe = add_remote(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, addr);

	wqe->value = swap;
	wqe->compare = compare;
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t amount)
{
	struct tv_send_wqe *wqe = add_remote(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, addr);

	wqe->value = amount;
	wqe->compare = 0;
}

static void wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, const void *value)
{
	memcpy(&add_remote(qp, IBV_WR_ATOMIC_WRITE, rkey, addr)->value, value, sizeof(uint64_t));
}

static void wr_flush(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, size_t length, uint8_t placement, uint8_t level)
{
	struct tv_send_wqe *wqe = add_remote(qp, (enum ibv_wr_opcode)TV_WR_FLUSH, rkey, addr);

	wqe->value = placement | level << 8;
	wqe->compare = length;
}

static void wr_send_tso(struct ibv_qp_ex *qp, void *header, uint16_t size, uint16_t mss)
{
	add(qp, IBV_WR_TSO);
	if (last(qp))
		fine(&of(qp)->batch, tv_set_header(of(qp)->sends.ring, last(qp), header, size, mss));
}

static void wr_set_xrc_srqn(struct ibv_qp_ex *qp, uint32_t number)
{
	if (last(qp) && qp->qp_base.qp_type == IBV_QPT_XRC_SEND)
		tv_set_srq(last(qp), number);
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	add(qp, IBV_WR_BIND_MW);
	if (last(qp))
		fine(&of(qp)->batch, tv_set_binding(last(qp), mw, IBV_MW_TYPE_2, rkey, info));
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	if (last(qp) && qp->qp_base.qp_type == IBV_QPT_UD)
		of(qp)->batch.lacks_address = !fine(&of(qp)->batch, tv_set_destination(last(qp), ah, qpn, qkey));
}

/* Whether the last request has data. A setter leaves any other as it is. */
static bool has_data(struct ibv_qp_ex *qp)
{
	const struct tv_send_wqe *wqe = last(qp);

	return wqe && wqe->opcode != IBV_WR_LOCAL_INV && wqe->opcode != IBV_WR_BIND_MW && wqe->opcode < TV_WR_FLUSH;
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	if (has_data(qp))
		fine(&of(qp)->batch, tv_set_list(of(qp)->sends.ring, last(qp), list, count));
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
	wr_set_sge_list(qp, 1, &(struct ibv_sge){ addr, length, lkey });
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list)
{
	if (!has_data(qp))
		return;
	struct tv_send_wqe *wqe = last(qp);
	bool fetches = wqe->opcode >= IBV_WR_RDMA_READ && wqe->opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD;

	wqe->total = wqe->count = 0;
	fine(&of(qp)->batch, fetches ? TV_INLINE_RESULT : TV_NO_MISTAKE);
	for (size_t i = 0; i < count; i++)
		fine(&of(qp)->batch, tv_add_inline(of(qp)->sends.ring, wqe, list[i].addr, list[i].length));
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *addr, size_t length)
{
	wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){ addr, length });
}

static void wr_start(struct ibv_qp_ex *ex)
{
	struct tv_qp *qp = of(ex);
	int error = may_post(ex->qp_base.context);

	if (error != EIO) /* a thread of the parent's may have held it */
		tv_lock_queue(&qp->sends);
	qp->batch = (struct tv_batch){ .tail = qp->sends.ring->tail, .error = error };
}

static void wr_abort(struct ibv_qp_ex *ex)
{
	struct tv_qp *qp = of(ex);

	for (uint64_t position = qp->sends.ring->tail; position != qp->batch.tail; position++)
		((struct tv_send_wqe *)tv_entry_at(qp->sends.ring, position))->freed_at = 0;
	tv_unlock_queue(&qp->sends);
}

static int wr_complete(struct ibv_qp_ex *ex)
{
	struct ibv_context *context = ex->qp_base.context;
	struct tv_qp *qp = of(ex);

	if (!fine(&qp->batch, qp->batch.lacks_address ? TV_NO_AH : TV_NO_MISTAKE)) {
		struct tv_batch spoiled = qp->batch;

		wr_abort(ex);
		return tv_result(spoiled.error) ?: tv_refuse_send(qp, "ibv_wr_complete", spoiled.mistake);
	}
	return tv_publish(&qp->sends, qp->batch.tail) ? tv_hot_call(context, TV_RING_SEND, qp->sends.doorbell, NULL) : 0;
}

void tv_set_batch_ops(struct ibv_qp_ex *qp)
{
#define SET(op) qp->op = op
	SET(wr_start), SET(wr_complete), SET(wr_abort);
	SET(wr_send), SET(wr_send_imm), SET(wr_send_inv), SET(wr_send_tso), SET(wr_local_inv), SET(wr_bind_mw);
	SET(wr_rdma_read), SET(wr_rdma_write), SET(wr_rdma_write_imm);
	SET(wr_atomic_cmp_swp), SET(wr_atomic_fetch_add), SET(wr_atomic_write);
	/* It follows wr_atomic_write, where an older header has no field but struct tv_qp has room. */
	memcpy((char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(void *), &(void *){ wr_flush }, sizeof(void *));
	SET(wr_set_xrc_srqn), SET(wr_set_ud_addr), SET(wr_set_sge), SET(wr_set_sge_list), SET(wr_set_inline_data), SET(wr_set_inline_data_list);
	tv_check_batches(qp);
}
