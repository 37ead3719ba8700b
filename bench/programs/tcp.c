/*
 * The bare TCP baselines. The end that is given a host dials, and prints the figures.
 *
 *   tcp spin|block SIZE COUNT PORT [HOST]    ping-pong, on non-blocking or blocking calls
 *   tcp relay SIZE COUNT PORT [HOST]         ping-pong for ever, with a thread that receives, and a line every COUNT
 *   tcp stream SIZE COUNT PORT [HOST]        one write for each message, spinning
 *   tcp window CC FROM UNTIL PORT [HOST]     bytes that arrive between two clock readings
 */
#include "common.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static void send_all(int fd, const char *p, size_t size, int flags)
{
	for (size_t done = 0; done < size;) {
		ssize_t n = send(fd, p + done, size - done, flags | MSG_NOSIGNAL);

		MUST(n > 0 || errno == EAGAIN);
		done += n > 0 ? n : 0;
	}
}

static void recv_all(int fd, char *p, size_t size, int flags)
{
	for (size_t done = 0; done < size;) {
		ssize_t n = recv(fd, p + done, size - done, flags);

		MUST(n > 0 || (n < 0 && errno == EAGAIN));
		done += n > 0 ? n : 0;
	}
}

/* Reports half of each round trip, as perftest does. */
static void ping_pong(int fd, bool client, size_t size, size_t count, int flags)
{
	char *out = buffer(size), *in = buffer(size);
	int64_t *samples = buffer(count * sizeof *samples);

	barrier(fd);
	int64_t start = now_ns(), last = start;

	for (size_t i = 0; i < count; i++) {
		if (!client) {
			recv_all(fd, in, size, flags);
			send_all(fd, out, size, flags);
			continue;
		}
		send_all(fd, out, size, flags);
		recv_all(fd, in, size, flags);
		int64_t now = now_ns();

		samples[i] = (now - last) / 2;
		last = now;
	}
	if (client) {
		print_delays("", samples, count);
		printf("rate=%f\n", count * 1e9 / (last - start));
	}
}

struct inbox {
	int fd;
	size_t size;
	sem_t arrived;
};

static void *relay(void *argument)
{
	struct inbox *in = argument;

	for (char *p = buffer(in->size);; sem_post(&in->arrived))
		recv_all(in->fd, p, in->size, 0);
	return NULL;
}

/* The line is as long as that of "rping -v", so that both fill their output's buffer as often. */
static _Noreturn void rounds(int fd, bool client, size_t size, size_t count)
{
	char *p = buffer(size);
	struct inbox in = { .fd = fd, .size = size };
	pthread_t thread;

	MUST(!sem_init(&in.arrived, 0, 0) && !pthread_create(&thread, NULL, relay, &in));
	for (long round = 0;; round++) {
		for (size_t i = 0; i < count; i++) {
			if (client)
				send_all(fd, p, size, 0);
			MUST(!sem_wait(&in.arrived));
			if (!client)
				send_all(fd, p, size, 0);
		}
		if (client) {
			printf("%74ld\n", round);
			fflush(stdout);
		}
	}
}

/* The clock stops once the receiver has read it all, as it does for an RC completion. */
static void stream(int fd, bool client, size_t size, size_t count)
{
	char *p = buffer(size);

	barrier(fd);
	int64_t start = now_ns();

	for (size_t i = 0; i < count; i++) {
		if (client)
			send_all(fd, p, size, MSG_DONTWAIT);
		else
			recv_all(fd, p, size, MSG_DONTWAIT);
	}
	barrier(fd);
	double rate = count * 1e9 / (now_ns() - start);

	if (client)
		printf("rate=%f\nbandwidth=%f\n", rate, rate * size);
}

static void window(int fd, bool client, int64_t from, int64_t until)
{
	enum { SIZE = 65536 };
	char *p = buffer(SIZE);
	int64_t bytes = 0;

	MUST(now_ns() < from);
	if (client) {
		while (now_ns() < until)
			send_all(fd, p, SIZE, 0);
		MUST(shutdown(fd, SHUT_WR) == 0);
		recv_all(fd, (char *)&bytes, sizeof bytes, 0);
		printf("bandwidth=%f\n", bytes * 1e9 / (until - from));
		return;
	}
	for (ssize_t n; (n = recv(fd, p, SIZE, 0)) != 0;) {
		int64_t now = now_ns();

		MUST(n > 0);
		if (now >= from && now < until)
			bytes += n;
	}
	send_all(fd, (char *)&bytes, sizeof bytes, 0);
}

int main(int argc, char **argv)
{
	MUST(argc >= 5);
	const char *mode = argv[1];

	if (strcmp(mode, "window") == 0) {
		MUST(argc >= 6);
		window(meet(argv[5], argv[6], argv[2]), argc > 6, atoll(argv[3]), atoll(argv[4]));
		return 0;
	}
	size_t size = atol(argv[2]), count = atol(argv[3]);
	int fd = meet(argv[4], argv[5], NULL);

	if (strcmp(mode, "stream") == 0)
		stream(fd, argc > 5, size, count);
	else if (strcmp(mode, "relay") == 0)
		rounds(fd, argc > 5, size, count);
	else
		ping_pong(fd, argc > 5, size, count, strcmp(mode, "spin") == 0 ? MSG_DONTWAIT : 0);
	return 0;
}
