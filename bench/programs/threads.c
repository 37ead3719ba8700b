/*
 * threads CPU...
 *
 * One thread on each CPU named, all on one device. Each streams between two QPs of its own, on a CQ
 * of its own, so the total shows whether threads wait for each other inside the library.
 */
#define _GNU_SOURCE
#include "link.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 4096, RUN_MS = 150 };

struct worker {
	struct end *end;
	struct ibv_qp *from, *to;
	int cpu;
	double rate;
	pthread_t thread;
};

static pthread_barrier_t ready;

static void burst(struct worker *w)
{
	for (int i = 0; i < DEPTH; i++)
		post_recv(w->end, w->to, SIZE);
	for (int i = 0; i < DEPTH; i++)
		post(w->end, w->from, IBV_WR_SEND, SIZE);
	await(w->end, DEPTH, DEPTH);
}

static void *work(void *arg)
{
	struct worker *w = arg;
	cpu_set_t cpus;
	long messages = 0;

	CPU_ZERO(&cpus);
	CPU_SET(w->cpu, &cpus);
	MUST(pthread_setaffinity_np(pthread_self(), sizeof cpus, &cpus) == 0);
	burst(w);
	pthread_barrier_wait(&ready);
	int64_t start = now_ns();

	for (; now_ns() - start < RUN_MS * 1000000LL; messages += DEPTH)
		burst(w);
	w->rate = messages * 1e9 / (now_ns() - start);
	return NULL;
}

int main(int argc, char **argv)
{
	MUST(argc >= 2);
	int n = argc - 1;
	struct worker *workers = buffer(n * sizeof *workers);
	double rate = 0;

	MUST(pthread_barrier_init(&ready, NULL, n) == 0);
	for (int i = 0; i < n; i++) {
		struct worker *w = &workers[i];

		w->cpu = atoi(argv[i + 1]);
		w->end = open_end(false);
		w->from = make_qp(w->end);
		w->to = make_qp(w->end);
		connect_local(w->from, w->to);
		MUST(pthread_create(&w->thread, NULL, work, w) == 0);
	}
	for (int i = 0; i < n; i++) {
		MUST(pthread_join(workers[i].thread, NULL) == 0);
		rate += workers[i].rate;
	}
	printf("rate=%f\n", rate);
	return 0;
}
