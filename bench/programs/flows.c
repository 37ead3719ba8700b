/*
 * flows QPS FROM UNTIL PORT [HOST]
 *
 * The client keeps each QP full of writes, sleeping between completions, and reports the mean
 * bandwidth of a QP between two clock readings. It is the counterpart of "tcp window".
 */
#include "link.h"

#include <stdio.h>
#include <stdlib.h>

static struct ibv_qp *next_completed(struct end *e)
{
	struct ibv_wc wc;
	bool armed = false;
	int n;

	while ((n = ibv_poll_cq(e->cq, 1, &wc)) == 0) {
		if (armed) {
			struct ibv_cq *cq;
			void *context;

			MUST(ibv_get_cq_event(e->cq->channel, &cq, &context) == 0);
			ibv_ack_cq_events(cq, 1);
		} else {
			MUST(ibv_req_notify_cq(e->cq, 0) == 0);
		}
		armed = !armed;
	}
	MUST(n == 1 && wc.status == IBV_WC_SUCCESS);
	return (struct ibv_qp *)(uintptr_t)wc.wr_id;
}

int main(int argc, char **argv)
{
	MUST(argc >= 5);
	int n = atoi(argv[1]), fd = meet(argv[4], argv[5], NULL);
	int64_t from = atoll(argv[2]), until = atoll(argv[3]), bytes = 0;
	struct end *e = open_end(true);
	struct ibv_qp **qps = buffer(n * sizeof *qps);
	int outstanding = argc > 5 ? n * DEPTH : 0;

	for (int i = 0; i < n; i++)
		qps[i] = make_qp(e);
	connect_over(fd, e, qps, n);
	MUST(now_ns() < from);
	for (int i = 0; i < outstanding; i++)
		post(e, qps[i % n], IBV_WR_RDMA_WRITE, REGION);
	while (outstanding > 0) {
		struct ibv_qp *qp = next_completed(e);
		int64_t now = now_ns();

		if (now >= until) {
			outstanding--;
			continue;
		}
		if (now >= from)
			bytes += REGION;
		post(e, qp, IBV_WR_RDMA_WRITE, REGION);
	}
	barrier(fd);
	printf("bandwidth=%f\n", bytes * 1e9 / (until - from) / n);
	return 0;
}
