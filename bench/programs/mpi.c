/* Two ranks: a ping-pong (half the round trip) and an allreduce, at 8 bytes and at 4 MiB. */
#include "common.h"

#include <mpi.h>

enum { SMALL = 8, LARGE = 4 << 20, SMALL_COUNT = 8000, LARGE_COUNT = 40 };

static int rank;
static void *out, *in;

static void ping_pong(int size)
{
	if (rank == 0)
		MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
	MPI_Recv(in, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	if (rank == 1)
		MPI_Send(out, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void allreduce(int size)
{
	MPI_Allreduce(out, in, size / sizeof(int64_t), MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
}

static void measure(const char *prefix, void (*step)(int), int size, int count, int legs)
{
	static int64_t samples[SMALL_COUNT];

	for (int i = 0; i < count / 10; i++)
		step(size);
	for (int i = 0; i < count; i++) {
		int64_t start = now_ns();

		step(size);
		samples[i] = (now_ns() - start) / legs;
	}
	if (rank == 0)
		print_delays(prefix, samples, count);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	out = buffer(LARGE);
	in = buffer(LARGE);
	measure("pingpong_small_", ping_pong, SMALL, SMALL_COUNT, 2);
	measure("pingpong_large_", ping_pong, LARGE, LARGE_COUNT, 2);
	measure("allreduce_small_", allreduce, SMALL, SMALL_COUNT, 1);
	measure("allreduce_large_", allreduce, LARGE, LARGE_COUNT, 1);
	MPI_Finalize();
	return 0;
}
