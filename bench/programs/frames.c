/*
 * frames WAY TEST COUNT PORT [HOST]: 64-byte frames on eth0, as a stream or a ping-pong.
 * WAY is verbs, udp, or a packet socket with a receive ring that sends by mmsg or by a ring too.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common.h"

/* The check sequence makes a frame 64 bytes. Its type is one for experiments, which no stack takes. */
enum { FRAME = 60, UDP_PAYLOAD = FRAME - 42, TYPE = 0x88B5, BATCH = 64, SLOT = 2048, SLOTS = 2048 };

static unsigned char frame[FRAME];
static int fd, peer;
static bool streaming;

static void open_udp(void)
{
	struct sockaddr_in at;
	socklen_t size = sizeof at;

	MUST((fd = socket(AF_INET, SOCK_DGRAM | (streaming ? 0 : SOCK_NONBLOCK), 0)) >= 0);
	MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ .tv_usec = 20000 }, sizeof(struct timeval)));
	MUST(!getsockname(peer, (void *)&at, &size) && !bind(fd, (void *)&at, size));
	MUST(!getpeername(peer, (void *)&at, &size) && !connect(fd, (void *)&at, size));
}

static void send_udp(int n)
{
	while (n--)
		MUST(send(fd, frame, UDP_PAYLOAD, 0) == UDP_PAYLOAD);
}

static int receive_udp(void)
{
	return recv(fd, frame, sizeof frame, 0) > 0;
}

static char *rings;

static void open_socket(int ring_count)
{
	struct tpacket_req ring = { 1 << 16, SLOTS * SLOT >> 16, SLOT, SLOTS };
	struct sockaddr_ll at = { .sll_family = AF_PACKET, .sll_protocol = htons(TYPE), .sll_ifindex = if_nametoindex("eth0") };

	MUST((fd = socket(AF_PACKET, SOCK_RAW, 0)) >= 0 && !setsockopt(fd, SOL_PACKET, PACKET_VERSION, &(int){ TPACKET_V2 }, sizeof(int)));
	MUST(!setsockopt(fd, SOL_PACKET, PACKET_QDISC_BYPASS, &(int){ 1 }, sizeof(int)) && !setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof ring));
	MUST(ring_count == 1 || !setsockopt(fd, SOL_PACKET, PACKET_TX_RING, &ring, sizeof ring));
	MUST((rings = mmap(NULL, ring_count * SLOTS * SLOT, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != MAP_FAILED);
	MUST(!bind(fd, (void *)&at, sizeof at));
}

static void open_mmsg(void)
{
	open_socket(1);
}

static void open_ring(void)
{
	open_socket(2);
}

static void send_mmsg(int n)
{
	static struct iovec data = { frame, FRAME };
	static struct mmsghdr messages[BATCH] = { [0 ... BATCH - 1].msg_hdr = { .msg_iov = &data, .msg_iovlen = 1 } };

	MUST(sendmmsg(fd, messages, n, 0) == n);
}

static void send_ring(int n)
{
	static unsigned next;

	while (n--) {
		struct tpacket2_hdr *slot = (void *)(rings + (SLOTS + next++ % SLOTS) * SLOT);

		memcpy((char *)slot + TPACKET_ALIGN(sizeof *slot), frame, slot->tp_len = FRAME);
		__atomic_store_n(&slot->tp_status, TP_STATUS_SEND_REQUEST, __ATOMIC_RELEASE);
	}
	MUST(send(fd, NULL, 0, 0) > 0);
}

static int receive_ring(void)
{
	static unsigned next;
	struct tpacket2_hdr *slot = (void *)(rings + next % SLOTS * SLOT);

	if (!(__atomic_load_n(&slot->tp_status, __ATOMIC_ACQUIRE) & TP_STATUS_USER))
		return 0;
	MUST(*((char *)slot + slot->tp_mac + 13) == (char)TYPE);
	next++;
	__atomic_store_n(&slot->tp_status, TP_STATUS_KERNEL, __ATOMIC_RELEASE);
	return 1;
}

static struct ibv_qp *qp;
static struct ibv_recv_wr receive;

static void open_verbs(void)
{
	static struct ibv_sge inbox;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_recv_wr *bad;
	struct {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_eth eth;
	} flow = {
		{ .size = sizeof flow, .num_of_specs = 1, .port = 1 },
		{ IBV_FLOW_SPEC_ETH, sizeof flow.eth, .val.ether_type = htons(TYPE), .mask.ether_type = 0xFFFF },
	};

	MUST(devices && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 2 * SLOTS, NULL, NULL, 0)));
	MUST((mr = ibv_reg_mr(pd, buffer(SLOT), SLOT, IBV_ACCESS_LOCAL_WRITE)));
	MUST((qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RAW_PACKET, .send_cq = cq, .recv_cq = cq, .cap = { 2 * BATCH, SLOTS, 1, 1, FRAME } })));
	for (struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 }; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | (attr.qp_state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
	inbox = (struct ibv_sge){ (uintptr_t)mr->addr, SLOT, mr->lkey };
	receive = (struct ibv_recv_wr){ .sg_list = &inbox, .num_sge = 1 };
	for (int i = 0; i < SLOTS; i++)
		MUST(!ibv_post_recv(qp, &receive, &bad));
	MUST(ibv_create_flow(qp, &flow.attr));
}

static int sends_pending;

static int receive_verbs(void)
{
	struct ibv_wc wcs[BATCH];
	struct ibv_recv_wr *bad;
	int frames = 0;

	for (int i = ibv_poll_cq(qp->recv_cq, BATCH, wcs); i-- > 0;) {
		MUST(wcs[i].status == IBV_WC_SUCCESS);
		if (wcs[i].opcode == IBV_WC_SEND)
			sends_pending--;
		else
			MUST(++frames && !ibv_post_recv(qp, &receive, &bad));
	}
	return frames;
}

static void send_verbs(int n)
{
	static struct ibv_sge data = { .length = FRAME };
	static struct ibv_send_wr chain[BATCH];
	struct ibv_send_wr *bad;

	for (int i = data.addr ? BATCH : 0; i < BATCH; i++) {
		bool last = i == BATCH - 1;

		data.addr = (uintptr_t)frame;
		chain[i] = (struct ibv_send_wr){
			.next = last ? NULL : &chain[i + 1], .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE | (last ? IBV_SEND_SIGNALED : 0), .sg_list = &data, .num_sge = 1
		};
	}
	while (sends_pending == 2)
		receive_verbs();
	MUST(++sends_pending && !ibv_post_send(qp, &chain[BATCH - n], &bad));
}

static const struct way {
	const char *name;
	void (*open)(void), (*send)(int n);
	int (*receive)(void);
} ways[] = {
	{ "udp", open_udp, send_udp, receive_udp },
	{ "mmsg", open_mmsg, send_mmsg, receive_ring },
	{ "ring", open_ring, send_ring, receive_ring },
	{ "verbs", open_verbs, send_verbs, receive_verbs },
	{ 0 },
};

/* Frames may be dropped, so the rate is the receiver's, from its first frame until the sender has gone quiet. */
static void stream(const struct way *way, int count, bool client)
{
	const int64_t quiet = 200e6;
	int64_t first = 0, last = 0;
	double rate = 0;

	for (int left = count; client && left > 0; left -= BATCH)
		way->send(left < BATCH ? left : BATCH);
	for (int got = 0, timed = 0, turn = 0; !client && (!first || (timed < count && (++turn % BATCH || now_ns() - last < quiet)));) {
		int n = way->receive();

		if ((got += n) > timed && (!first || !n || got - timed >= BATCH || got == count)) {
			last = now_ns();
			first = first ?: last;
			rate = 1e9 * (timed = got) / (last - first + 1);
		}
	}
	swap(peer, &rate, sizeof rate);
	if (client)
		printf("rate=%f\n", rate);
}

static void ping_pong(const struct way *way, int count, bool client)
{
	int64_t *samples = buffer(count * sizeof *samples), start = now_ns();

	for (int i = 0; i < count; i++) {
		int64_t before = now_ns();

		if (client)
			way->send(1);
		while (!way->receive())
			;
		if (!client)
			way->send(1);
		samples[i] = (now_ns() - before) / 2;
	}
	if (client) {
		printf("rate=%f\n", 1e9 * count / (now_ns() - start));
		print_delays("", samples, count);
	}
	barrier(peer);
}

int main(int argc, char **argv)
{
	const struct way *way = ways;
	struct ifreq request = { .ifr_name = "eth0" };

	MUST(argc >= 5);
	for (; strcmp(way->name, argv[1]); way++)
		MUST(way[1].name);
	streaming = !strcmp(argv[2], "stream");
	peer = meet(argv[4], argv[5], NULL);
	MUST(!ioctl(peer, SIOCGIFHWADDR, &request));
	swap(peer, memcpy(frame, request.ifr_hwaddr.sa_data, 6), 6);
	memcpy(frame + 6, request.ifr_hwaddr.sa_data, 6);
	memcpy(frame + 12, &(uint16_t){ htons(TYPE) }, 2);
	way->open();
	barrier(peer);
	(streaming ? stream : ping_pong)(way, atoi(argv[3]), argv[5]);
}
