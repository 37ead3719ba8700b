/* Tells the engine where a program under check calls the verbs. Its posts get wrappers, so that other programs' pay nothing. */
#include <execinfo.h>

#include "front.h"

bool tv_checking;
static struct ibv_context_ops plain;
static int (*plain_complete)(struct ibv_qp_ex *);

/* Each frame takes time to find. The first may be that of a function in verbs.h. */
enum { POST_DEPTH = 4, CALL_DEPTH = 8 };

/*
 * Unwinding takes longer than a post. So once a place has posted often, its stacks end with it, or with its caller if it is
 * a function of verbs.h that was not inlined. That has a small frame, and a pointer to it. Threads race here to no harm.
 */
static struct place {
	void *address;
	unsigned posts, framed;
} places[251];
enum { OFTEN = 1024, SMALL_FRAME = 128 };

static inline __attribute__((always_inline)) void note(struct ibv_context *context, int depth)
{
	void *stack[1 + TV_STACK] = { 0 }, *address = __builtin_return_address(0), **frame = __builtin_frame_address(0), **outer = *frame;
	void *caller = (uintptr_t)outer - (uintptr_t)frame <= SMALL_FRAME ? outer[1] : NULL;
	struct place *place = &places[(uintptr_t)address % (sizeof places / sizeof *places)];
	int saved = errno;

	if (place->address != address)
		*place = (struct place){ .address = address };
	if (depth == POST_DEPTH && place->posts >= OFTEN) {
		stack[1] = address;
		stack[2] = place->framed >= OFTEN / 2 ? caller : NULL;
	} else {
		if (backtrace(stack, 1 + depth) < 2) /* there is no libgcc_s */
			stack[1] = address;
		place->framed += caller && caller == stack[2];
		place->posts++;
	}
	tv_hot_call(context, TV_NOTE_STACK, stack + 1, NULL);
	errno = saved;
}

void tv_note_caller(struct ibv_context *context)
{
	note(context, CALL_DEPTH);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	note(qp->context, POST_DEPTH);
	return plain.post_send(qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	note(qp->context, POST_DEPTH);
	return plain.post_recv(qp, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	note(srq->context, POST_DEPTH);
	return plain.post_srq_recv(srq, wr, bad);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	note(qp->qp_base.context, POST_DEPTH);
	return plain_complete(qp);
}

void tv_begin_check(struct verbs_context *verbs)
{
	struct ibv_context_ops *ops = &verbs->context.ops;

	note(&verbs->context, CALL_DEPTH); /* the first backtrace loads a library */
	plain = *ops;
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->post_srq_recv = post_srq_recv;
	tv_checking = true;
}

void tv_check_batches(struct ibv_qp_ex *qp)
{
	plain_complete = qp->wr_complete;
	if (tv_checking)
		qp->wr_complete = wr_complete;
}
