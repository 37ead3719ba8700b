/* ibv_post_send, ibv_post_recv, ibv_post_srq_recv, ibv_post_wq_recv and ibv_bind_mw. */
#include <endian.h>
#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "post.h"

/* A holder of lower priority runs only if we sleep. */
void tv_await_queue(struct tv_queue *queue)
{
	enum { SPINS = 200, YIELDS = 10 };

	for (unsigned tries = 0; __atomic_load_n(&queue->busy, __ATOMIC_RELAXED) || __atomic_exchange_n(&queue->busy, 1, __ATOMIC_ACQUIRE); tries++)
		if (tries > SPINS + YIELDS)
			syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = 1000 }, NULL); /* not a cancellation point */
		else if (tries > SPINS)
			sched_yield();
}

static int refuse_post(struct ibv_context *context, const char *verb, enum tv_mistake mistake, const struct tv_work_ring *ring)
{
	static const char *const reasons[] = {
		[TV_SEND_STATE] = "the QP takes sends from RTS on, unless it is of a type that takes none",
		[TV_RECV_STATE] = "the QP is in RESET and takes receives from INIT on, or is of a type that takes none",
		[TV_HAS_SRQ] = "the QP takes its receives from an SRQ",
		[TV_OPCODE] = "a QP of this type, on this device, does not take that opcode",
		[TV_FLAGS] = "unknown send flags",
		[TV_BAD_LIST] = "num_sge is negative, or sg_list is NULL",
		[TV_LONG_LIST] = "the list is longer than the queue's max_sge of",
		[TV_LONG_INLINE] = "the inline data is longer than the QP's max_inline_data of",
		[TV_NULL_INLINE] = "inline data is at address 0",
		[TV_INLINE_RESULT] = "a read or an atomic takes no inline data",
		[TV_NO_AH] = "a datagram has no address handle",
		[TV_ATOMIC_WRITE] = "an atomic write takes 8 inline bytes, as ibv_wr_atomic_write gives them",
		[TV_PLAIN_FLUSH] = "only ibv_wr_flush can describe a flush",
		[TV_WINDOW_TYPE] = "IBV_WR_BIND_MW takes a window of type 2, and ibv_bind_mw one of type 1",
		[TV_TSO_HEADER] = "the TSO header is NULL, or longer than the QP's max_tso_header",
		[TV_NO_REQUEST] = "a setter came before any request",
		[TV_SEND_FULL] = "the send queue is full; a slot is free once its completion, or a later one, has been polled",
		[TV_RECV_FULL] = "the receive queue is full",
	};
	const char *reason = reasons[mistake];
	char text[100];

	if (mistake == TV_LONG_LIST || mistake == TV_LONG_INLINE) {
		snprintf(text, sizeof text, "%s %u", reason, mistake == TV_LONG_LIST ? ring->max_sge : ring->max_inline);
		reason = text;
	}
	return tv_refuse(context, verb, mistake >= TV_SEND_FULL ? ENOMEM : EINVAL, reason);
}

int tv_refuse_send(struct tv_qp *qp, const char *verb, enum tv_mistake mistake)
{
	if (mistake == TV_SEND_FULL)
		TV_CALL(qp->ibv.qp_base.context, note_full, qp);
	return refuse_post(qp->ibv.qp_base.context, verb, mistake, qp->sends.ring);
}

enum tv_mistake tv_set_binding(struct tv_send_wqe *wqe, const struct ibv_mw *mw, enum ibv_mw_type type, uint32_t tag,
			       const struct ibv_mw_bind_info *info)
{
	if (!mw || mw->type != type)
		return TV_WINDOW_TYPE;
	*(struct tv_binding *)(wqe + 1) = (struct tv_binding){
		.window_key = mw->rkey,
		.new_key = (mw->rkey & ~0xffu) | (tag & 0xff),
		.region_key = info->mr ? info->mr->lkey : 0,
		.addr = info->addr,
		.length = info->length,
		.access = info->mw_access_flags,
	};
	return TV_NO_MISTAKE;
}

static inline bool is_bad_list(const struct ibv_sge *list, int count)
{
	return TV_UNLIKELY(count < 0 || (!list && count));
}

static inline enum tv_mistake write_payload(const struct tv_work_ring *ring, struct tv_send_wqe *wqe, const struct ibv_send_wr *wr)
{
	enum tv_mistake mistake = TV_NO_MISTAKE;

	if (!(wr->send_flags & IBV_SEND_INLINE))
		return tv_set_list(ring, wqe, wr->sg_list, wr->num_sge);
	for (int i = 0; i < wr->num_sge && !mistake; i++)
		mistake = tv_add_inline(ring, wqe, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
	return mistake;
}

static inline __attribute__((always_inline)) enum tv_mistake write_send(const struct tv_qp *qp, struct tv_send_wqe *wqe,
									const struct ibv_send_wr *wr, enum ibv_mw_type binds)
{
	const struct tv_work_ring *ring = qp->sends.ring;

	tv_begin_send(wqe, wr->wr_id, wr->opcode, wr->send_flags);
	wqe->imm = be32toh(wr->imm_data);
	wqe->addr = wr->wr.rdma.remote_addr;
	wqe->key = wr->wr.rdma.rkey;
	if (wr->opcode == IBV_WR_BIND_MW)
		return tv_set_binding(wqe, wr->bind_mw.mw, binds, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
	if (wr->opcode != IBV_WR_LOCAL_INV && is_bad_list(wr->sg_list, wr->num_sge))
		return TV_BAD_LIST;
	if (qp->ibv.qp_base.qp_type >= IBV_QPT_UD) {
		if (qp->ibv.qp_base.qp_type == IBV_QPT_UD)
			return tv_set_destination(wqe, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey) ?: write_payload(ring, wqe, wr);
		tv_set_srq(wqe, wr->qp_type.xrc.remote_srqn);
	}
	if (wr->opcode <= IBV_WR_SEND_WITH_IMM)
		return write_payload(ring, wqe, wr);
	switch ((int)wr->opcode) {
	case IBV_WR_TSO:
		return tv_set_header(ring, wqe, wr->tso.hdr, wr->tso.hdr_sz, wr->tso.mss) ?: write_payload(ring, wqe, wr);
	case TV_WR_FLUSH:
		return TV_PLAIN_FLUSH;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wqe->key = wr->wr.atomic.rkey;
		wqe->value = wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? wr->wr.atomic.swap : wr->wr.atomic.compare_add;
		wqe->compare = wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? wr->wr.atomic.compare_add : 0;
		break;
	case IBV_WR_ATOMIC_WRITE:
		if (!(wr->send_flags & IBV_SEND_INLINE) || wr->num_sge != 1 || wr->sg_list->length != sizeof wqe->value || !wr->sg_list->addr)
			return TV_ATOMIC_WRITE;
		memcpy(&wqe->value, (void *)wr->sg_list->addr, sizeof wqe->value);
		return TV_NO_MISTAKE;
	case IBV_WR_LOCAL_INV:
	case IBV_WR_SEND_WITH_INV:
		wqe->key = wr->invalidate_rkey;
		return wr->opcode == IBV_WR_LOCAL_INV ? TV_NO_MISTAKE : write_payload(ring, wqe, wr);
	default:
		break;
	}
	return tv_set_list(ring, wqe, wr->sg_list, wr->num_sge);
}

/* Leaves *wr at the first request that it refuses. */
static inline __attribute__((always_inline)) int send_chain(struct tv_qp *qp, struct ibv_send_wr **wr, const char *verb, enum ibv_mw_type binds)
{
	struct ibv_context *context = qp->ibv.qp_base.context;
	enum tv_mistake mistake = TV_NO_MISTAKE;
	int rc = tv_enter(tv_context(context)->generation);

	if (rc)
		return tv_result(rc);
	tv_lock_queue(&qp->sends);
	uint64_t tail = qp->sends.ring->tail;
	for (; *wr; *wr = (*wr)->next, tail++) {
		struct tv_send_wqe *wqe = tv_entry_at(qp->sends.ring, tail);

		if ((mistake = tv_check_send(qp, tail, (*wr)->opcode, (*wr)->send_flags) ?: write_send(qp, wqe, *wr, binds)))
			break;
		wqe->freed_at = UINT64_MAX;
	}
	if (tv_publish(&qp->sends, tail))
		tv_ring(TV_RING_SEND, qp->sends.doorbell);
	tv_leave();
	return TV_UNLIKELY(mistake) ? tv_refuse_send(qp, verb, mistake) : 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	int rc = send_chain((struct tv_qp *)qp, &wr, "ibv_post_send", IBV_MW_TYPE_2);

	if (rc && bad)
		*bad = wr;
	return rc;
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	struct ibv_send_wr wr = {
		.wr_id = bind->wr_id,
		.opcode = IBV_WR_BIND_MW,
		.send_flags = bind->send_flags,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), bind->bind_info },
	}, *chain = &wr;

	if (tv_inherited(mw->context) || (bind->bind_info.mr && tv_inherited(bind->bind_info.mr->context)))
		return tv_result(EIO);
	TV_NOTE_CALLER(qp->context);
	int rc = send_chain((struct tv_qp *)qp, &chain, "ibv_bind_mw", IBV_MW_TYPE_1);
	if (!rc)
		mw->rkey = wr.bind_mw.rkey;
	return rc;
}

static inline enum tv_mistake write_receive(const struct tv_work_ring *ring, uint64_t position, const struct ibv_recv_wr *wr)
{
	struct tv_recv_wqe *wqe = tv_entry_at(ring, position);

	if (TV_UNLIKELY(!__atomic_load_n(&ring->takes, __ATOMIC_RELAXED)))
		return TV_RECV_STATE;
	if (is_bad_list(wr->sg_list, wr->num_sge))
		return TV_BAD_LIST;
	if (TV_UNLIKELY((uint32_t)wr->num_sge > ring->max_sge))
		return TV_LONG_LIST;
	if (TV_UNLIKELY(position - __atomic_load_n(&ring->head, __ATOMIC_ACQUIRE) >= ring->depth))
		return TV_RECV_FULL;
	wqe->id = wr->wr_id;
	wqe->count = wr->num_sge;
	if (wr->num_sge)
		wqe->list[0] = wr->sg_list[0];
	for (int i = 1; TV_UNLIKELY(i < wr->num_sge); i++) {
		wqe->list[i] = wr->sg_list[i];
		__asm__(""); /* lists are short, so this must not become a call of memcpy */
	}
	return TV_NO_MISTAKE;
}

static inline __attribute__((always_inline)) int receive_chain(struct ibv_context *context, struct tv_queue *queue, struct ibv_recv_wr *wr,
							       struct ibv_recv_wr **bad, bool shared)
{
	enum tv_mistake mistake = TV_HAS_SRQ;
	int rc = queue->ring ? tv_result(tv_enter(tv_context(context)->generation)) : 0;

	if (!rc && queue->ring) {
		tv_lock_queue(queue);
		uint64_t tail = queue->ring->tail;
		for (mistake = TV_NO_MISTAKE; wr && !(mistake = write_receive(queue->ring, tail, wr)); wr = wr->next)
			tail++;
		if (TV_UNLIKELY(tv_publish(queue, tail)))
			tv_ring(shared ? TV_RING_SRQ : TV_RING_RECV, queue->doorbell);
		tv_leave();
	}
	if (TV_UNLIKELY(!rc && mistake && wr))
		rc = refuse_post(context, shared ? "ibv_post_srq_recv" : "ibv_post_recv", mistake, queue->ring);
	if (TV_UNLIKELY(rc) && bad)
		*bad = wr;
	return rc;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return receive_chain(qp->context, &((struct tv_qp *)qp)->receives, wr, bad, false);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return receive_chain(srq->context, &((struct tv_srq *)srq)->receives, wr, bad, true);
}

int tv_post_wq_recv(struct ibv_wq *wq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	TV_NOTE_CALLER(wq->context);
	return receive_chain(wq->context, &((struct tv_wq *)wq)->receives, wr, bad, false);
}

void tv_set_post_ops(struct verbs_context *verbs)
{
	verbs->context.ops.post_send = post_send;
	verbs->context.ops.post_recv = post_recv;
	verbs->context.ops.post_srq_recv = post_srq_recv;
	verbs->context.ops.bind_mw = bind_mw;
}
