/* Tells the engine where a program under check calls the verbs. Its posts get wrappers, so that other programs' pay nothing. */
#include <execinfo.h>

#include "front.h"

bool tv_checking;
static struct ibv_context_ops plain;
static int (*plain_complete)(struct ibv_qp_ex *);

static inline __attribute__((always_inline)) void note(struct ibv_context *context, int depth)
{
	void *stack[1 + TV_STACK] = { 0 };
	int saved = errno;

	if (backtrace(stack, 1 + depth) < 2) /* there is no libgcc_s */
		stack[1] = __builtin_return_address(0);
	tv_hot_call(context, TV_NOTE_STACK, stack + 1, NULL);
	errno = saved;
}

/* Each frame takes time to find. The first may be that of a function in verbs.h. */
enum { POST_DEPTH = 4, CALL_DEPTH = 8 };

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
