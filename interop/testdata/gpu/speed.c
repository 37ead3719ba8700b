/* Times writes between two processes' GPU memory, and between their host memory. It fails if the first are under 0.8 of the second. */
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "buffers.h"

enum { LONGEST = 64 << 20, TOTAL = 512 << 20, DEPTH = 8, ROUNDS = 5 };

static double seconds(struct buffer local, struct buffer remote, size_t size)
{
	struct timespec start, end;
	int count = TOTAL / size;

	clock_gettime(CLOCK_MONOTONIC, &start);
	for (int i = 0; i < count + DEPTH; i++) {
		succeed(i >= DEPTH);
		if (i < count)
			request(pair.qp[0], IBV_WR_RDMA_WRITE, local, remote, size);
	}
	clock_gettime(CLOCK_MONOTONIC, &end);
	return end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
}

int main(void)
{
	int sockets[2], slow = 0;
	struct buffer local[2], remote[2];
	struct ibv_mr keys[2];

	MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	bool target = !fork();
	close(sockets[!target]);
	pair = open_pair(8);
	use_gpu(0);
	for (enum kind kind = HOST; kind <= DEVICE; kind++) {
		struct address a = address_of(&pair, 0);

		local[kind] = make(kind, LONGEST);
		a.key = local[kind].mr->rkey, a.memory = local[kind].at;
		MUST(write(sockets[target], &a, sizeof a) == sizeof a && read(sockets[target], &a, sizeof a) == sizeof a);
		keys[kind].rkey = a.key, remote[kind] = (struct buffer){ kind, a.memory, &keys[kind] };
		if (kind == HOST)
			aim(pair.qp[0], a);
	}
	if (target)
		return read(sockets[target], &slow, 1);
	for (size_t size = 1 << 20; size <= LONGEST; size *= 64) {
		double total[2] = { 0 };

		for (int i = 0; i < 2 * (ROUNDS + 1); i++) /* the first round touches the pages */
			total[i % 2] += (i >= 2) * seconds(local[i % 2], remote[i % 2], size);
		printf("%zu MiB writes: GPU %.1f GB/s, host %.1f GB/s, ratio %.2f\n", size >> 20, 1e-9 * TOTAL * ROUNDS / total[DEVICE],
		       1e-9 * TOTAL * ROUNDS / total[HOST], total[HOST] / total[DEVICE]);
		slow |= total[HOST] < 0.8 * total[DEVICE];
	}
	return slow;
}
