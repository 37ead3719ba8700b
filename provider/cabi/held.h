/* What C may read of the Go object behind a `go` field. See handle_unsafe.go. */
#ifndef TV_HELD_H
#define TV_HELD_H

#include "abi.h"

/* A context's starts a list of its objects', oldest first. Read it only once its engine is dead. */
struct tv_held {
	const struct tv_held *next;
	struct ibv_context **context; /* the object's field, which is a protection domain's first */
	bool is_domain;
};

#endif
