/*
 * The bare UDP baselines. Both ends spin. The one that is given a host prints the figures.
 *
 *   udp spin SIZE COUNT PORT [HOST]      ping-pong
 *   udp stream SIZE COUNT PORT [HOST]    COUNT times SIZE bytes in datagrams of 4,096, with segmentation and receive offload
 */
#include "common.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { SEGMENT = 4096, TRAIN = 15 * SEGMENT, BUFFER = 4 << 20 };

/* Returns a UDP socket that is connected to the other end of a TCP connection. */
static int beside(int tcp)
{
	struct sockaddr_in at;
	socklen_t size = sizeof at;
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	MUST(fd >= 0 && !getsockname(tcp, (void *)&at, &size));
	at.sin_port = 0;
	MUST(!bind(fd, (void *)&at, size) && !getsockname(fd, (void *)&at, &size));
	MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ BUFFER }, sizeof(int)));
	swap(tcp, &at, size);
	MUST(!connect(fd, (void *)&at, size));
	return fd;
}

static void await(int fd, char *p, size_t size)
{
	while (recv(fd, p, size, MSG_DONTWAIT) < 0)
		MUST(errno == EAGAIN);
}

/* Reports half of each round trip, as perftest does. */
static void ping_pong(int tcp, int fd, bool client, size_t size, size_t count)
{
	char *p = buffer(size);
	int64_t *samples = buffer(count * sizeof *samples);

	barrier(tcp);
	int64_t start = now_ns(), last = start;

	for (size_t i = 0; i < count; i++) {
		if (!client)
			await(fd, p, size);
		MUST(send(fd, p, size, 0) > 0);
		if (!client)
			continue;
		await(fd, p, size);
		int64_t now = now_ns();

		samples[i] = (now - last) / 2;
		last = now;
	}
	if (client) {
		print_delays("", samples, count);
		printf("rate=%f\n", count * 1e9 / (last - start));
	}
}

/* Nothing holds the sender back, so the figure is of the bytes that arrive. */
static void stream(int tcp, int fd, bool client, size_t size, size_t count)
{
	char *p = buffer(size + TRAIN), over;
	int64_t bytes = 0;

	MUST(!setsockopt(fd, SOL_UDP, UDP_SEGMENT, &(int){ SEGMENT }, sizeof(int)));
	MUST(!setsockopt(fd, SOL_UDP, UDP_GRO, &(int){ 1 }, sizeof(int)));
	barrier(tcp);
	int64_t start = now_ns();

	for (size_t sent = 0; client && sent < size * count; sent += TRAIN)
		MUST(send(fd, p + sent % size, TRAIN, 0) == TRAIN);
	while (!client) {
		ssize_t n = recv(fd, p + bytes % size, TRAIN, MSG_DONTWAIT);

		if (n > 0)
			bytes += n;
		else if (recv(tcp, &over, 1, MSG_DONTWAIT | MSG_PEEK) >= 0)
			break;
	}
	swap(tcp, &bytes, sizeof bytes);
	double bandwidth = bytes * 1e9 / (now_ns() - start);

	if (client)
		printf("rate=%f\nbandwidth=%f\n", bandwidth / size, bandwidth);
}

int main(int argc, char **argv)
{
	MUST(argc >= 5);
	int tcp = meet(argv[4], argv[5], NULL), fd = beside(tcp);

	(strcmp(argv[1], "stream") ? ping_pong : stream)(tcp, fd, argc > 5, atol(argv[2]), atol(argv[3]));
	return 0;
}
