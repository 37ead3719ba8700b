/* required BYTES WAY: moves that much between two QPs of its own, and ends in that way. */
#define _GNU_SOURCE
#include <signal.h>
#include <unistd.h>

#include "pair.h"

/* Sends a datagram from a QP to itself, or to a second. */
static void datagram(struct pair *p, uint32_t size, int to)
{
	struct ibv_qp *qp[2];

	for (int i = 0; i < 2; i++) {
		struct ibv_qp_init_attr init = { .send_cq = p->cq, .recv_cq = p->cq, .qp_type = IBV_QPT_UD, .cap = { 1, 1, 1, 1, 0 } };
		struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1 };

		MUST((qp[i] = ibv_create_qp(p->pd, &init)));
		MUST(!ibv_modify_qp(qp[i], &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
		a.qp_state = IBV_QPS_RTR;
		MUST(!ibv_modify_qp(qp[i], &a, IBV_QP_STATE));
		a.qp_state = IBV_QPS_RTS;
		MUST(!ibv_modify_qp(qp[i], &a, IBV_QP_STATE | IBV_QP_SQ_PSN));
	}
	struct ibv_ah_attr where = { .is_global = 1, .port_num = 1, .grh.dgid = address_of(p, 0).gid };
	struct ibv_sge out = { (uintptr_t)p->memory, size, p->mr->lkey }, in = { out.addr + size, size + 40, out.lkey };
	struct ibv_recv_wr *refused, receive = { .sg_list = &in, .num_sge = 1 };
	struct ibv_send_wr *bad, send = {
		.opcode = IBV_WR_SEND, .sg_list = &out, .num_sge = 1, .wr.ud = { ibv_create_ah(p->pd, &where), qp[to]->qp_num, 1 }
	};

	MUST(!ibv_post_recv(qp[to], &receive, &refused) && !ibv_post_send(qp[0], &send, &bad));
	MUST(next(p->cq).status == IBV_WC_SUCCESS);
}

int main(int argc, char **argv)
{
	MUST(argc == 3);
	size_t size = atol(argv[1]);
	struct pair p = open_pair(2 * size + 40);

#define WAY(name) !strcmp(argv[2], name)
	if (WAY("ud_self") || WAY("ud_pair"))
		return datagram(&p, size, WAY("ud_pair")), 0;
	aim(p.qp[0], address_of(&p, !WAY("rc_self")));
	aim(p.qp[1], address_of(&p, 0));
	if (WAY("no_descriptors"))
		closefrom(3);
	copy_once(&p, size);
	if (WAY("close"))
		MUST(!ibv_destroy_qp(p.qp[0]) && !ibv_close_device(p.context));
	if (WAY("failed_exec"))
		MUST(execl("/absent", "absent", NULL));
	if (WAY("exec"))
		execlp("true", "true", NULL);
	if (WAY("_exit"))
		_exit(0);
	if (WAY("killed_later"))
		sleep(2);
	if (WAY("killed") || WAY("killed_later"))
		raise(SIGKILL);
	return 0;
}
