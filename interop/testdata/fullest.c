/* fullest OURS THEIRS [write]: two ends meet through those files. One writes full queues of the longest inline data, and the other checks them. */
#include <stdbool.h>
#include <unistd.h>

#include "pair.h"

enum { DEPTH = 32768, INLINE = 828, ROUNDS = 3 };

int main(int argc, char **argv)
{
	struct pair p = open_pair((size_t)DEPTH * INLINE);
	struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { DEPTH, 1, 1, 1, INLINE } };
	bool writes = argc == 4;
	struct address ours, theirs;
	FILE *file;

	MUST(!writes || (p.qp[0] = ibv_create_qp(p.pd, &init)));
	ours = address_of(&p, 0);
	MUST((file = fopen(argv[1], "w")) && fwrite(&ours, sizeof ours, 1, file) && !fclose(file));
	while (!(file = fopen(argv[2], "r")) || fread(&theirs, sizeof theirs, 1, file) + fclose(file) != 1)
		usleep(10000);
	aim(p.qp[0], theirs);
	for (int round = 0; writes && round < ROUNDS; round++) {
		static struct ibv_send_wr wrs[DEPTH], *bad;
		static struct ibv_sge sges[DEPTH];

		for (size_t i = 0; i < DEPTH; i++) {
			sges[i] = (struct ibv_sge){ (uintptr_t)memset(p.memory + i * INLINE, round + i, INLINE), INLINE, 0 };
			wrs[i] = (struct ibv_send_wr){
				.next = i + 1 < DEPTH ? &wrs[i + 1] : NULL, .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sges[i], .num_sge = 1,
				.send_flags = IBV_SEND_INLINE | (i + 1 < DEPTH ? 0 : IBV_SEND_SIGNALED), .wr.rdma = { theirs.memory + i * INLINE, theirs.key },
			};
		}
		MUST(!ibv_post_send(p.qp[0], wrs, &bad) && next(p.cq).status == IBV_WC_SUCCESS);
	}
	if (writes) {
		MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
	} else {
		post_receive(p.qp[0]);
	}
	MUST(next(p.cq).status == IBV_WC_SUCCESS);
	for (size_t i = 0; i < (size_t)DEPTH * INLINE; i++)
		MUST(p.memory[i] == (char)(ROUNDS - 1 + i / INLINE));
	return 0;
}
