/*
 * first QPS PORT [HOST]
 *
 * Both ends post the first message of each of their QPs at once, so every connection is dialled
 * from both sides. It reports the time until both have had all their completions.
 */
#include "link.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	MUST(argc >= 3);
	int n = atoi(argv[1]), fd = meet(argv[2], argv[3], NULL);
	struct end *e = open_end(false);
	struct ibv_qp **qps = buffer(n * sizeof *qps);

	MUST(2 * n <= e->cq->cqe);
	for (int i = 0; i < n; i++) {
		qps[i] = make_qp(e);
		post_recv(e, qps[i], SMALL);
	}
	connect_over(fd, e, qps, n);
	int64_t start = now_ns();

	for (int i = 0; i < n; i++)
		post(e, qps[i], IBV_WR_SEND, SMALL);
	await(e, n, n);
	barrier(fd);
	printf("all=%f\n", (now_ns() - start) / 1e3);
	return 0;
}
