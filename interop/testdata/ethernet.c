/* What only C's side of raw packet QPs has: specifications, counters, TSO and extended completions. */
#include <arpa/inet.h>
#include <unistd.h>

#include "pair.h"

static struct ibv_qp *raw_qp(struct pair *p, struct ibv_cq *cq, uint32_t flags)
{
	struct ibv_qp *qp = ibv_create_qp_ex(p->context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_RAW_PACKET, .pd = p->pd, .send_cq = p->cq, .recv_cq = cq, .cap = { 8, 8, 1, 1, 64 }, .sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_MAX_TSO_HEADER | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.create_flags = flags, .max_tso_header = 58, .send_ops_flags = IBV_QP_EX_WITH_TSO,
	});

	MUST(qp);
	for (struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 }; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | (attr.qp_state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
	return qp;
}

int main(void)
{
	enum { MSS = 1000, PAYLOAD = 2 * MSS + 100 };
	static unsigned char header[58] = {
		2, [5] = 9, 2, [11] = 8, [12] = 0x81, 0, 0, 5, 0x08, 0, 0x45, [26] = 64, IPPROTO_TCP, [30] = 10, 1, 1, 1, 10, 1, 1, 2, 0, 5, 0, 80, [50] = 0x50, 0x10,
	};
	struct pair p = open_pair(8192);
	struct ibv_cq_ex *cq = ibv_create_cq_ex(p.context, &(struct ibv_cq_init_attr_ex){
		.cqe = 8, .channel = p.channel, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_CVLAN | IBV_WC_EX_WITH_FLOW_TAG });
	struct ibv_qp *sender = raw_qp(&p, p.cq, 0), *receiver = raw_qp(&p, ibv_cq_ex_to_cq(cq), IBV_QP_CREATE_CVLAN_STRIPPING);
	struct ibv_counters *counters = ibv_create_counters(p.context, &(struct ibv_counters_init_attr){ 0 });
	struct __attribute__((packed, aligned(4))) {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_eth eth;
		struct ibv_flow_spec_ipv4_ext ip;
		struct ibv_flow_spec_tcp_udp tcp;
		struct ibv_flow_spec_action_tag tag;
		struct ibv_flow_spec_counter_action count;
	} rule = {
		{ .size = sizeof rule, .num_of_specs = 5, .port = 1 },
		{ IBV_FLOW_SPEC_ETH, sizeof rule.eth, .val.vlan_tag = htons(5), .mask.vlan_tag = htons(0xFFF) },
		{ IBV_FLOW_SPEC_IPV4_EXT, sizeof rule.ip, .val = { .dst_ip = htonl(0x0A010100), .ttl = 64 }, .mask = { .dst_ip = htonl(0xFFFFFF00), .ttl = 0xFF } },
		{ IBV_FLOW_SPEC_TCP, sizeof rule.tcp, .val.dst_port = htons(80), .mask.dst_port = 0xFFFF },
		{ IBV_FLOW_SPEC_ACTION_TAG, sizeof rule.tag, 1234 },
		{ IBV_FLOW_SPEC_ACTION_COUNT, sizeof rule.count, counters },
	}, wrong;

#define REFUSED(change, code) MUST((wrong = rule, change, !ibv_create_flow(receiver, &wrong.attr) && errno == code))
	REFUSED(wrong.eth.size = 0, EINVAL);
	REFUSED(wrong.ip.type = IBV_FLOW_SPEC_ETH, EINVAL);
	REFUSED(wrong.attr.type = IBV_FLOW_ATTR_SNIFFER, EINVAL);
	REFUSED(wrong.attr.port = 2, EINVAL);
	REFUSED(wrong.count.counters = NULL, EINVAL);
	REFUSED(wrong.tcp.type = IBV_FLOW_SPEC_GRE, EOPNOTSUPP);
	MUST(!ibv_create_flow(p.qp[0], &rule.attr) && errno == EOPNOTSUPP);
	for (uint32_t i = 0; i < 2; i++)
		MUST(!ibv_attach_counters_point_flow(counters, &(struct ibv_counter_attach_attr){ .counter_desc = i, .index = 1 - i }, NULL));
	MUST(ibv_create_flow(receiver, &rule.attr) && ibv_destroy_qp(receiver) == EBUSY && !ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0));

	struct ibv_sge payload = { (uintptr_t)p.memory, PAYLOAD, p.mr->lkey }, inbox = { (uintptr_t)p.memory + 4096, 2048, p.mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &inbox, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr send = { .opcode = IBV_WR_TSO, .sg_list = &payload, .num_sge = 1, .send_flags = IBV_SEND_IP_CSUM, .tso = { header, sizeof header, MSS } }, *bad;
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(sender);
	struct ibv_cq *announced;
	void *context;

	for (int i = 0; i < 6; i++)
		MUST(!ibv_post_recv(receiver, &receive, &bad_receive));
	MUST(!ibv_post_send(sender, &send, &bad) && next(p.cq).opcode == IBV_WC_TSO);
	ibv_wr_start(ex);
	ibv_wr_send_tso(ex, header, sizeof header, MSS);
	ibv_wr_set_sge_list(ex, 1, &payload);
	MUST(!ibv_wr_complete(ex) && next(p.cq).status == IBV_WC_SUCCESS);
	send.tso.hdr_sz++;
	MUST(ibv_post_send(sender, &send, &bad) == EINVAL && !ibv_get_cq_event(p.channel, &announced, &context));
	for (int i = 0; i < 6; i++) {
		while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
			;
		MUST(!cq->status && ibv_wc_read_byte_len(cq) == sizeof header - 4 + (i % 3 < 2 ? MSS : 100));
		MUST(ibv_wc_read_cvlan(cq) == 5 && ibv_wc_read_flow_tag(cq) == 1234 && ibv_wc_read_wc_flags(cq) == IBV_WC_IP_CSUM_OK);
		ibv_end_poll(cq);
	}
	uint64_t counts[2];
	MUST(!ibv_read_counters(counters, counts, 2, 0) && counts[1] == 6 && counts[0] == 2 * (PAYLOAD + 3 * sizeof header));
	puts("done");
	fflush(stdout);
	pause();
}
