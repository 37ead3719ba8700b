/* Contexts, and what becomes of them in the child of a fork. */
#ifndef TV_CONTEXT_H
#define TV_CONTEXT_H

#include "front.h"

/* What the front allocates for a protection domain. */
struct tv_domain {
	struct tv_pd pd;
	struct tv_pd *parent_of; /* NULL unless it is a parent domain */
	struct tv_td *td;	 /* a parent domain's, or NULL */
};

/* Every queue is safe for threads, so a thread domain only counts its users. */
struct tv_td {
	struct ibv_td ibv;
	unsigned users;
};

/* device.c: fills in the front's part of a zeroed context. */
void tv_init_context(struct tv_context *context, struct ibv_device *device, unsigned generation);

/* These allocate an object, and fill in the front's part. */
struct tv_qp *tv_new_qp(struct ibv_context *context, void *qp_context, enum ibv_qp_type type);
struct tv_srq *tv_new_srq(struct ibv_pd *pd, void *srq_context);

/* xrc.c: makes a target QP or, given a number, opens one. */
struct ibv_qp *tv_xrc_qp(struct ibv_context *context, struct ibv_xrcd *xrcd, void *qp_context, uint32_t *number);

/* loader.c: gives ENOMEM while the loaded engine is living on its reserve of memory. */
int tv_check_room(void);

/* loader.c: the loaded engine's tv_detach. */
void tv_detach_engine(void);

/* inherit.c. These return 0 or an errno, which they also set. */

/* Makes an inherited context and its protection domains this process's own. Others are left as they are. */
int tv_take_over(struct ibv_context *context);
int tv_close_inherited(struct ibv_context *context);
void tv_contexts_in_child(void);

/* Comes before the making of any object. */
static inline int tv_may_create(struct ibv_context *context)
{
	return tv_take_over(context) ?: tv_check_room();
}

#endif
