/* cm ADDRESS: both ends of connections, through the system's librdmacm. */
#include <arpa/inet.h>
#include <dirent.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>

#include "pair.h"

static struct rdma_event_channel *server_events, *client_events;
static struct sockaddr_in at = { .sin_family = AF_INET };
static unsigned char bytes[256];

/* Takes the next event, which must be of that type and status and start with that much of bytes. */
static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type, int status, size_t length)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(channel, &event));
	if (event->event != type || event->status != status)
		fprintf(stderr, "got %s, status %d\n", rdma_event_str(event->event), event->status);
	MUST(event->event == type && event->status == status);
	MUST(!length || (event->param.conn.private_data_len >= length && !memcmp(event->param.conn.private_data, bytes, length)));
	MUST(type != RDMA_CM_EVENT_CONNECT_REQUEST || (event->param.conn.responder_resources == 2 && event->param.conn.initiator_depth == 3));
	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	MUST(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { 4, 64, 1, 1, 0 } }));
}

static void destroy(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	MUST(!rdma_destroy_id(id));
}

static struct rdma_cm_id *dial(int port)
{
	struct rdma_cm_id *id;
	uint8_t tos = 0x28;

	at.sin_port = htons(port);
	MUST(!rdma_create_id(client_events, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (struct sockaddr *)&at, 1000));
	expect(client_events, RDMA_CM_EVENT_ADDR_RESOLVED, 0, 0);
	MUST(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1) && !rdma_resolve_route(id, 1000));
	expect(client_events, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, 0);
	add_qp(id);
	MUST(!rdma_connect(id, &(struct rdma_conn_param){ bytes, 56, .initiator_depth = 2, .responder_resources = 3, .rnr_retry_count = 7 }));
	return id;
}

static struct rdma_cm_id *answer(int delay)
{
	struct rdma_cm_id *id = expect(server_events, RDMA_CM_EVENT_CONNECT_REQUEST, 0, 56);

	sleep(delay);
	add_qp(id);
	MUST(!rdma_accept(id, &(struct rdma_conn_param){ .private_data = bytes, .private_data_len = 196 }));
	expect(client_events, RDMA_CM_EVENT_ESTABLISHED, 0, 196);
	return expect(server_events, RDMA_CM_EVENT_ESTABLISHED, 0, 0);
}

static void both_disconnect(int times)
{
	while (times--) {
		struct rdma_cm_id *client = dial(4000), *server = answer(0);
		struct ibv_send_wr *bad, write = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };

		MUST(!ibv_post_send(client->qp, &write, &bad) && next(client->send_cq).status == IBV_WC_SUCCESS);
		MUST(!rdma_disconnect(client) && !rdma_disconnect(server));
		expect(client_events, RDMA_CM_EVENT_DISCONNECTED, 0, 0);
		expect(server_events, RDMA_CM_EVENT_DISCONNECTED, 0, 0);
		destroy(client);
		destroy(server);
	}
}

static sem_t rejected;

/* Like rping's event thread, but slow to come back. Its second wait must end only by cancellation. */
static void *read_for_ever(void *channel)
{
	struct timespec start, now;

	expect(channel, RDMA_CM_EVENT_REJECTED, 8, 0);
	clock_gettime(CLOCK_MONOTONIC, &start);
	sem_post(&rejected);
	do
		clock_gettime(CLOCK_MONOTONIC, &now);
	while ((now.tv_sec - start.tv_sec) * 1e3 + (now.tv_nsec - start.tv_nsec) / 1e6 < 5);
	rdma_get_cm_event(channel, &(struct rdma_cm_event *){ NULL });
	return NULL;
}

static void close_under_reader(void)
{
	struct rdma_cm_id *client = dial(4001);
	pthread_t reader;
	void *result;

	MUST(!sem_init(&rejected, 0, 0) && !pthread_create(&reader, NULL, read_for_ever, client_events) && !sem_wait(&rejected));
	destroy(client);
	rdma_destroy_event_channel(client_events);
	usleep(50000);
	MUST(!pthread_cancel(reader) && !pthread_join(reader, &result) && result == PTHREAD_CANCELED);
}

static long status_of(const char *format)
{
	FILE *file = fopen("/proc/self/status", "r");
	char line[256];
	long value = -1;

	while (fgets(line, sizeof line, file) && sscanf(line, format, &value) != 1)
		;
	fclose(file);
	return value;
}

static int descriptors(void)
{
	struct dirent **names;
	int n = scandir("/proc/self/fd", &names, NULL, NULL);

	for (int i = 0; i < n; i++)
		free(names[i]);
	free(names);
	return n;
}

static void print_usage(void)
{
	usleep(300000);
	printf("usage %d %ld %ld\n", descriptors(), status_of("Threads: %ld"), status_of("RssAnon: %ld"));
}

int main(int argc, char **argv)
{
	struct rdma_cm_id *listener, *client, *server;

	for (size_t i = 0; i < sizeof bytes; i++)
		bytes[i] = i + 1;
	MUST(argc == 2 && inet_pton(AF_INET, argv[1], &at.sin_addr) == 1);
	MUST((server_events = rdma_create_event_channel()) && (client_events = rdma_create_event_channel()));
	MUST(!rdma_create_id(server_events, &listener, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&(struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(4000) }));
	MUST(!rdma_listen(listener, 0));

	client = dial(4001);
	destroy(expect(client_events, RDMA_CM_EVENT_REJECTED, 8, 0));

	client = dial(4000);
	server = expect(server_events, RDMA_CM_EVENT_CONNECT_REQUEST, 0, 56);
	MUST(!rdma_reject(server, bytes, 148));
	destroy(expect(client_events, RDMA_CM_EVENT_REJECTED, 28, 148));
	destroy(server);

	client = dial(4000);
	server = answer(10);
	for (uint64_t id = 0; id < 64; id++)
		MUST(!ibv_post_recv(client->qp, &(struct ibv_recv_wr){ .wr_id = id }, &(struct ibv_recv_wr *){ NULL }));
	MUST(!rdma_disconnect(client) && client->qp->state == IBV_QPS_ERR);
	for (uint64_t id = 0; id < 64; id++) {
		struct ibv_wc wc = next(client->recv_cq);
		MUST(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == id);
	}
	expect(server_events, RDMA_CM_EVENT_DISCONNECTED, 0, 0);
	expect(client_events, RDMA_CM_EVENT_DISCONNECTED, 0, 0);
	destroy(expect(server_events, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, 0));
	destroy(client);

	both_disconnect(300);
	print_usage();
	both_disconnect(1000);
	print_usage();
	close_under_reader();
	return 0;
}
