/* mpi [short|kill]: point-to-point, collective and one-sided traffic, every byte of it checked. */
#include <malloc.h>
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>

#include "must.h"

enum { LARGEST = 64 << 20 };

static int rank, ranks, left, right;
static unsigned char *out, *in;

static unsigned char byte_of(int owner, size_t size, size_t i)
{
	return (uint32_t)(i * 2654435761u + size) >> 13 ^ owner * 61;
}

static void fill(unsigned char *p, int owner, size_t size)
{
	for (size_t i = 0; i < size; i++)
		p[i] = byte_of(owner, size, i);
}

static void check(unsigned char *p, int owner, size_t size)
{
	for (size_t i = 0; i < size; i++)
		MUST(p[i] == byte_of(owner, size, i));
	memset(p, 0, size);
}

static void two_sided(size_t size)
{
	fill(out, rank, size);
	MPI_Sendrecv(out, size, MPI_BYTE, right, 0, in, size, MPI_BYTE, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	check(in, left, size);

	MPI_Bcast(rank == 1 ? out : in, size, MPI_BYTE, 1, MPI_COMM_WORLD);
	if (rank != 1)
		check(in, 1, size);

	MPI_Allreduce(out, in, size, MPI_BYTE, MPI_BXOR, MPI_COMM_WORLD);
	for (int other = 1; other < ranks; other++)
		for (size_t i = 0; i < size; i++)
			in[i] ^= byte_of(other, size, i);
	check(in, 0, size);
}

/* Each round's buffers have the last one's addresses and other pages, so a registration cache must hear of free. */
static void with_new_buffers(void)
{
	enum { SIZE = 2 << 20, ROUNDS = 4 };

	MUST(mallopt(M_MMAP_THRESHOLD, SIZE / 2));
	for (size_t size = SIZE; size > SIZE - ROUNDS; size--) {
		unsigned char *from = malloc(SIZE), *to = malloc(SIZE);

		MUST(from && to);
		fill(from, rank, size);
		MPI_Sendrecv(from, size, MPI_BYTE, right, 0, to, size, MPI_BYTE, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		check(to, left, size);
		free(from);
		free(to);
	}
}

static void one_sided(MPI_Win window, size_t size)
{
	MPI_Win_fence(0, window);
	MPI_Put(out, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	MPI_Get(out, size, MPI_BYTE, left, 0, size, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	check(in, left, size);
	check(out, (left + ranks - 1) % ranks, size);
}

static void count_together(MPI_Win window)
{
	enum { ADDS = 50 };
	int64_t one = 1, old;

	MPI_Win_fence(0, window);
	for (int i = 0; i < ADDS; i++) {
		MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
		MPI_Win_fence(0, window);
	}
	MUST(rank != 0 || *(int64_t *)in == ADDS * ranks);
}

int main(int argc, char **argv)
{
	static const size_t sizes[] = { 1, 100, 4097, 65537, 1 << 20, LARGEST };
	const char *mode = argc > 1 ? argv[1] : "";
	MPI_Win window;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
	with_new_buffers();
	MUST((out = calloc(1, LARGEST)) && (in = calloc(1, LARGEST)));
	MPI_Win_create(in, LARGEST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes - !strcmp(mode, "short"); i++) {
		two_sided(sizes[i]);
		if (i == 2 && rank == 3 && !strcmp(mode, "kill")) {
			fputs("rank 3 is dying\n", stderr);
			raise(SIGKILL);
		}
		one_sided(window, sizes[i]);
	}
	count_together(window);
	MPI_Win_free(&window);
	printf("rank %d: all data is right\n", rank);
	return MPI_Finalize();
}
