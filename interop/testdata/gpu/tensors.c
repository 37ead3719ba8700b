/* For tensors.py. */
#include "buffers.h"

/* Writes one range over another. */
void write_over(uint64_t source, uint64_t target, size_t size)
{
	if (!pair.pd)
		pair = connected_pair(8);
	struct buffer a = { .at = source, .mr = ibv_reg_mr(pair.pd, (void *)source, size, 0) };
	struct buffer b = { .at = target, .mr = ibv_reg_mr(pair.pd, (void *)target, size, RIGHTS) };

	MUST(a.mr && b.mr);
	request(pair.qp[0], IBV_WR_RDMA_WRITE, a, b, size);
	succeed(1);
	MUST(!ibv_dereg_mr(a.mr) && !ibv_dereg_mr(b.mr));
}
