#include "common.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

_Noreturn void fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: failed: %s (errno: %s)\n", file, line, what, strerror(errno));
	exit(1);
}

int64_t now_ns(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

void sleep_ms(int ms)
{
	struct timespec t = {ms / 1000, ms % 1000 * 1000000L};

	while (nanosleep(&t, &t) != 0)
		MUST(errno == EINTR);
}

void *buffer(size_t size)
{
	void *p;

	MUST(posix_memalign(&p, 4096, size) == 0);
	return memset(p, 1, size);
}

static int ascending(const void *a, const void *b)
{
	int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;

	return (x > y) - (x < y);
}

void print_delays(const char *prefix, int64_t *samples, size_t n)
{
	MUST(n > 0);
	qsort(samples, n, sizeof *samples, ascending);
	printf("%sp50=%.3f\n", prefix, samples[n / 2] / 1e3);
	printf("%sp99=%.3f\n", prefix, samples[n * 99 / 100] / 1e3);
	printf("%smax=%.3f\n", prefix, samples[n - 1] / 1e3);
}

int meet(const char *port, const char *host, const char *cc)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
	int on = 1, fd = socket(AF_INET, SOCK_STREAM, 0);

	MUST(fd >= 0);
	MUST(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
	if (cc)
		MUST(setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, cc, strlen(cc)) == 0);
	if (host) {
		MUST(inet_pton(AF_INET, host, &at.sin_addr) == 1);
		MUST(connect(fd, (struct sockaddr *)&at, sizeof at) == 0);
		return fd;
	}
	MUST(bind(fd, (struct sockaddr *)&at, sizeof at) == 0);
	MUST(listen(fd, 1) == 0);
	int accepted = accept(fd, NULL, NULL);

	MUST(accepted >= 0);
	close(fd);
	return accepted;
}

void swap(int fd, void *p, size_t n)
{
	/* In pieces that fit the socket's buffer, since both ends write first. */
	for (size_t done = 0; done < n; done += 4096) {
		ssize_t piece = n - done < 4096 ? n - done : 4096;

		MUST(send(fd, (char *)p + done, piece, MSG_NOSIGNAL) == piece);
		MUST(recv(fd, (char *)p + done, piece, MSG_WAITALL) == piece);
	}
}

void barrier(int fd)
{
	char token = 0;

	swap(fd, &token, 1);
}
