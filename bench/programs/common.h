/* What the benchmark's programs share. Each prints its figures as name=value lines. */
#ifndef BENCH_COMMON_H
#define BENCH_COMMON_H

#include <stddef.h>
#include <stdint.h>

/* Exits, naming the expression and errno, unless ok holds. */
#define MUST(ok) ((ok) ? (void)0 : fail(__FILE__, __LINE__, #ok))
_Noreturn void fail(const char *file, int line, const char *what);

/* CLOCK_MONOTONIC, which both ends share: every host is a namespace of this machine. */
int64_t now_ns(void);
void sleep_ms(int ms);

/* Page-aligned memory that has already been touched. */
void *buffer(size_t size);

/* Sorts samples (nanoseconds) and prints p50, p99 and max in microseconds, under a prefix. */
void print_delays(const char *prefix, int64_t *samples, size_t n);

/*
 * Returns a blocking TCP_NODELAY connection: dialled if there is a host, else accepted.
 * cc names a congestion control, or is NULL for the host's default.
 */
int meet(const char *port, const char *host, const char *cc);

/* Sends n bytes and receives the peer's n in their place. With n of 1, it is a barrier. */
void swap(int fd, void *p, size_t n);
void barrier(int fd);

#endif
