/* The verbs set-up that the benchmark's programs share. Any failure ends the program. */
#ifndef BENCH_LINK_H
#define BENCH_LINK_H

#include "common.h"

#include <infiniband/verbs.h>
#include <stdbool.h>

enum { DEPTH = 16, SMALL = 64, REGION = 1 << 16 };

/* A CQ and a region, with any number of RC QPs of DEPTH on them. One thread uses it at a time. */
struct end {
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	uint64_t peer_addr; /* the other end's region, once connect_over has run */
	uint32_t peer_key;
	long sent, received; /* completions that have been polled and not yet awaited */
};

struct end *open_end(bool with_channel);
struct ibv_qp *make_qp(struct end *e);

/* Connects n QPs to those of the peer at the other end of fd, in order. */
void connect_over(int fd, struct end *e, struct ibv_qp **qps, int n);
/* Connects two QPs of this process. */
void connect_local(struct ibv_qp *a, struct ibv_qp *b);

/* Messages leave from the start of the region and arrive at its start. All are signalled. */
void post_recv(struct end *e, struct ibv_qp *qp, uint32_t size);
void post(struct end *e, struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t size);

/* Polls once, counting what completed. */
void poll_once(struct end *e);
/* Spins until there are that many completions of each kind, and takes them. */
void await(struct end *e, long sent, long received);

/* One round trip of SMALL bytes. It needs a receive posted, and leaves one. */
void bounce(struct end *e, struct ibv_qp *qp, bool first);

#endif
