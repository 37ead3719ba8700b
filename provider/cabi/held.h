/* What C may read of the Go object behind a `go` field. See handle_unsafe.go. */
#ifndef TV_HELD_H
#define TV_HELD_H

#include "abi.h"

enum tv_kind {
	TV_KIND_CONTEXT,
	TV_KIND_PD,
	TV_KIND_MR,
	TV_KIND_MW,
	TV_KIND_AH,
	TV_KIND_CHANNEL,
	TV_KIND_CQ,
	TV_KIND_SRQ,
	TV_KIND_QP,
};

/* A context's starts a list of its objects', oldest first. Read it only once its engine is dead. */
struct tv_held {
	const struct tv_held *next;
	void **field; /* the `go` field that points here */
	enum tv_kind kind;
};

#endif
