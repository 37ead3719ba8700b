/*
 * scale QPS PORT [HOST]
 *
 * What idle QPs cost: the time to connect them and carry a message on each, the memory that they
 * take, their effect on a busy QP that shares their CQ, and the CPU used while nothing happens.
 */
#include "link.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { ROUND_TRIPS = 8000, SETTLE_MS = 800, IDLE_MS = 400 };

static double resident_bytes(void)
{
	FILE *f = fopen("/proc/self/statm", "r");
	long pages, file_pages;

	MUST(f && fscanf(f, "%*d %ld %ld", &pages, &file_pages) == 2);
	fclose(f);
	return (double)(pages - file_pages) * sysconf(_SC_PAGESIZE);
}

static double cpu_ns(void)
{
	struct timespec t;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &t);
	return t.tv_sec * 1e9 + t.tv_nsec;
}

static void latency(const char *prefix, struct end *e, struct ibv_qp *qp, bool client)
{
	static int64_t samples[ROUND_TRIPS];

	for (int i = 0; i < ROUND_TRIPS; i++) {
		int64_t start = now_ns();

		bounce(e, qp, client);
		samples[i] = (now_ns() - start) / 2;
	}
	print_delays(prefix, samples, ROUND_TRIPS);
}

int main(int argc, char **argv)
{
	MUST(argc >= 3);
	bool client = argc > 3;
	int n = atoi(argv[1]), fd = meet(argv[2], argv[3], NULL);
	struct end *e = open_end(false);
	struct ibv_qp *busy = make_qp(e), **idle = buffer(n * sizeof *idle);

	post_recv(e, busy, SMALL);
	connect_over(fd, e, &busy, 1);
	latency("lone_", e, busy, client);

	double before = resident_bytes();

	barrier(fd);
	int64_t start = now_ns();

	for (int i = 0; i < n; i++) {
		idle[i] = make_qp(e);
		post_recv(e, idle[i], SMALL);
	}
	connect_over(fd, e, idle, n);
	for (int i = 0; client && i < n; i++)
		post(e, idle[i], IBV_WR_SEND, SMALL);
	await(e, client ? n : 0, client ? 0 : n);
	barrier(fd);
	printf("connect=%f\n", (now_ns() - start) / 1e3 / n);

	sleep_ms(SETTLE_MS);
	double cpu = cpu_ns();

	start = now_ns();
	sleep_ms(IDLE_MS);
	/* Memory and CPU are those of whichever end used more. */
	double mine[2] = {100 * (cpu_ns() - cpu) / (now_ns() - start), (resident_bytes() - before) / n};
	double theirs[2] = {mine[0], mine[1]};

	swap(fd, theirs, sizeof theirs);
	printf("idle_cpu=%f\n", mine[0] > theirs[0] ? mine[0] : theirs[0]);
	printf("memory=%f\n", mine[1] > theirs[1] ? mine[1] : theirs[1]);

	latency("", e, busy, client);
	barrier(fd);
	return 0;
}
