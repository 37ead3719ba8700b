/*
 * habits PORT [HOST]
 *
 * The delays met by programs that do not poll all the time. Each trial first runs the traffic that
 * makes the engine defer most to its caller, and then stops calling it.
 */
#include "link.h"

#include <pthread.h>
#include <stdio.h>

enum { TRIALS = 11, WARM_UP = 300, PAUSE_MS = 10, POLLERS = 4, CROWD_TRIPS = 200 };

static int control;
static bool client;

static void compute_until(int64_t deadline)
{
	while (now_ns() < deadline)
		;
}

/* Gives each end the other's clock reading. */
static int64_t peer_time(int64_t mine)
{
	swap(control, &mine, sizeof mine);
	return mine;
}

/* The client streams in bursts, posts a last one and sleeps. When does its last message arrive? */
static int64_t post_then_sleep(struct end *e, struct ibv_qp *qp)
{
	enum { BURST = DEPTH / 2 };
	int64_t mark = 0;

	for (int i = 0; !client && i < BURST; i++)
		post_recv(e, qp, SMALL);
	barrier(control);
	for (int left = WARM_UP; left >= 0; left--) {
		if (client) {
			for (int i = 0; i < BURST; i++)
				post(e, qp, IBV_WR_SEND, SMALL);
			mark = now_ns();
			if (left == 0)
				sleep_ms(PAUSE_MS);
			await(e, BURST, 0);
			continue;
		}
		await(e, 0, BURST);
		mark = now_ns();
		for (int i = 0; left > 0 && i < BURST; i++)
			post_recv(e, qp, SMALL);
	}
	return peer_time(mark) - mark;
}

/* After a ping-pong, the server takes one more message and computes. When does the send complete? */
static int64_t receive_then_compute(struct end *e, struct ibv_qp *qp)
{
	for (int i = 0; i < WARM_UP; i++)
		bounce(e, qp, client);
	int64_t start = now_ns();

	if (client) {
		post(e, qp, IBV_WR_SEND, SMALL);
		await(e, 1, 0);
	} else {
		await(e, 0, 1);
		compute_until(start + PAUSE_MS * 1000000LL);
		post_recv(e, qp, SMALL);
	}
	return now_ns() - start;
}

/* After a ping-pong, the server spins on its memory alone. When does it see the client's write? */
static int64_t poll_then_spin(struct end *e, struct ibv_qp *qp)
{
	enum { LENGTH = 2 * SMALL }; /* past what the ping-pong overwrites */
	volatile char *flag = (char *)e->mr->addr + LENGTH - 1;

	*flag = client;
	for (int i = 0; i < WARM_UP; i++)
		bounce(e, qp, client);
	if (client)
		compute_until(now_ns() + 50000); /* so that the server's last poll is over */
	else
		while (!*flag)
			;
	int64_t mark = now_ns();

	if (client) {
		post(e, qp, IBV_WR_RDMA_WRITE, LENGTH);
		await(e, 1, 0);
	}
	return peer_time(mark) - mark;
}

static struct poller {
	struct end *end;
	struct ibv_qp *qp;
	int64_t *samples;
	pthread_t thread;
} pollers[POLLERS];

static void *poller_main(void *arg)
{
	struct poller *p = arg;

	for (int i = 0; i < CROWD_TRIPS; i++) {
		int64_t start = now_ns();

		bounce(p->end, p->qp, client);
		p->samples[i] = (now_ns() - start) / 2;
	}
	return NULL;
}

/* Several threads share each side's core, each spinning in a ping-pong of its own. */
static void crowd(void)
{
	static int64_t samples[POLLERS * CROWD_TRIPS];

	for (int i = 0; i < POLLERS; i++) {
		pollers[i].samples = samples + i * CROWD_TRIPS;
		MUST(pthread_create(&pollers[i].thread, NULL, poller_main, &pollers[i]) == 0);
	}
	for (int i = 0; i < POLLERS; i++)
		MUST(pthread_join(pollers[i].thread, NULL) == 0);
	print_delays("crowd_", samples, POLLERS * CROWD_TRIPS);
}

static void trials(const char *prefix, int64_t (*habit)(struct end *, struct ibv_qp *))
{
	int64_t samples[TRIALS];

	for (int i = 0; i < TRIALS; i++) {
		barrier(control);
		samples[i] = habit(pollers[0].end, pollers[0].qp);
	}
	print_delays(prefix, samples, TRIALS);
}

int main(int argc, char **argv)
{
	MUST(argc >= 2);
	client = argc > 2;
	control = meet(argv[1], argv[2], NULL);
	for (struct poller *p = pollers; p < pollers + POLLERS; p++) {
		p->end = open_end(false);
		p->qp = make_qp(p->end);
		post_recv(p->end, p->qp, SMALL);
		connect_over(control, p->end, &p->qp, 1);
		bounce(p->end, p->qp, client);
	}
	trials("sleep_", post_then_sleep);
	trials("compute_", receive_then_compute);
	trials("spin_", poll_then_spin);
	barrier(control);
	crowd();
	barrier(control);
	return 0;
}
