/* Contexts, and what becomes of them in the child of a fork. */
#ifndef TV_CONTEXT_H
#define TV_CONTEXT_H

#include "front.h"

/* What the front allocates for a protection domain. */
struct tv_domain {
	struct tv_pd pd;
	struct tv_pd *parent_of; /* NULL unless it is a parent domain */
};

/* device.c: fills in the front's part of a zeroed context. */
void tv_init_context(struct tv_context *context, unsigned generation);

/* loader.c: gives ENOMEM while the loaded engine is living on its reserve of memory. */
int tv_check_room(void);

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
