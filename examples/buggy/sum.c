/*
 * Sends its arguments from one QP to another, which adds them up. It has four bugs, and
 * docs/testing.md finds each of them.
 */
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { RECEIVES = 4 };

static void *need(void *object)
{
	if (!object)
		perror("sum"), exit(1);
	return object;
}

static void aim(struct ibv_qp *qp, struct ibv_qp *peer, uint16_t lid)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {
		.port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .port_num = 1, .dlid = lid }, /* bug 2: a LID alone serves only on InfiniBand */
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]) ? NULL : qp);
}

int main(int argc, char **argv)
{
	static struct { uint64_t out, in; } memory;
	struct ibv_device **devices = need(ibv_get_device_list(NULL));
	struct ibv_context *context = need(ibv_open_device(need(devices[0])));
	struct ibv_pd *pd = need(ibv_alloc_pd(context));
	struct ibv_mr *mr = need(ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE));
	struct ibv_cq *cq = need(ibv_create_cq(context, 16, NULL, NULL, 0));
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = { 1, RECEIVES, 1, 1, 0 }, .sq_sig_all = 1 };
	struct ibv_qp *sender = need(ibv_create_qp(pd, &init)), *receiver = need(ibv_create_qp(pd, &init));
	struct ibv_port_attr port;
	uint64_t sum = 0;

	need(ibv_query_port(context, 1, &port) ? NULL : &port);
	aim(sender, receiver, port.lid);
	aim(receiver, sender, port.lid);

	struct ibv_sge in = { (uintptr_t)&memory.in, sizeof memory.in, mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 }, *bad_receive;
	for (int i = 0; i < RECEIVES; i++) /* bug 1: they are never posted again */
		need(ibv_post_recv(receiver, &receive, &bad_receive) ? NULL : receiver);

	for (int i = 1; i < argc; i++) {
		struct ibv_sge out = { (uintptr_t)&memory.out, sizeof(int), mr->lkey }; /* bug 4: the wrong size */
		struct ibv_send_wr send = { .wr_id = i, .opcode = IBV_WR_SEND, .sg_list = &out, .num_sge = 1 }, *bad_send;
		struct ibv_wc wc;

		memory.out = strtoull(argv[i], NULL, 10);
		need(ibv_post_send(sender, &send, &bad_send) ? NULL : sender);
		for (int done = 0; done < 2;)
			done += ibv_poll_cq(cq, 1, &wc); /* bug 3: nobody looks at wc.status */
		sum += memory.in;
	}
	printf("%" PRIu64 "\n", sum);
}
