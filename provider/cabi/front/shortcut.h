/*
 * The two calls that can often be answered without entering Go, which would be most of their
 * cost. The engine decides when: cq.Shelf and qp.Tray have the rules.
 */
#ifndef TV_SHORTCUT_H
#define TV_SHORTCUT_H

#include "front.h"

/* Takes the completion that the engine has on offer, if there is one. */
static inline bool tv_take_offer(struct tv_cq *cq, struct tv_completion *taken)
{
	if (tv_inherited(cq->ibv.context))
		return false;
	uint64_t turn = __atomic_load_n(&cq->turn, __ATOMIC_ACQUIRE);

	if (turn % 2 == 0)
		return false;
	*taken = cq->offered;
	return __atomic_compare_exchange_n(&cq->turn, &turn, turn + 1, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
}

/* Leaves a lone receive of one element in the QP's tray, if the engine allows one. */
static inline bool tv_leave_receive(struct tv_qp *qp, const struct ibv_recv_wr *wr)
{
	if (!wr || wr->next || wr->num_sge != 1 || !wr->sg_list || tv_inherited(qp->ibv.qp_base.context))
		return false;
	if (__atomic_test_and_set(&qp->filling, __ATOMIC_ACQUIRE))
		return false;
	uint32_t counts = __atomic_load_n(&qp->tray.counts, __ATOMIC_ACQUIRE), filled = counts & 0xffff;
	bool left = filled < counts >> 16;

	if (left) {
		qp->tray.slots[filled] = (struct tv_receive){ wr->wr_id, *wr->sg_list };
		left = __atomic_compare_exchange_n(&qp->tray.counts, &counts, counts + 1, false, __ATOMIC_ACQ_REL,
						   __ATOMIC_RELAXED);
	}
	__atomic_clear(&qp->filling, __ATOMIC_RELEASE);
	return left;
}

#endif
