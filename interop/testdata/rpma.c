/* A librpma server, or its client: writes to the server's memory, flushes it and reads it back. */
#include <librpma.h>
#include <string.h>

#include "must.h"

enum { SIZE = 1 << 20, USAGE = RPMA_MR_USAGE_READ_SRC | RPMA_MR_USAGE_READ_DST | RPMA_MR_USAGE_WRITE_SRC | RPMA_MR_USAGE_WRITE_DST };

static char memory[2 * SIZE];

static void await(struct rpma_conn *conn, enum rpma_conn_event want)
{
	enum rpma_conn_event event;

	MUST(!rpma_conn_next_event(conn, &event) && event == want);
}

static void complete(struct rpma_conn *conn)
{
	struct rpma_cq *cq;
	struct ibv_wc wc;

	MUST(!rpma_conn_get_cq(conn, &cq) && !rpma_cq_wait(cq) && !rpma_cq_get_wc(cq, 1, &wc, NULL) && !wc.status);
}

int main(int argc, char **argv)
{
	bool serves = argc == 2;
	char description[200];
	size_t length;
	struct ibv_context *context;
	struct rpma_peer *peer;
	struct rpma_mr_local *ours;
	struct rpma_mr_remote *theirs;
	struct rpma_ep *endpoint;
	struct rpma_conn_req *request;
	struct rpma_conn *conn;

	MUST(!rpma_utils_get_ibv_context(argv[1], serves ? RPMA_UTIL_IBV_CONTEXT_LOCAL : RPMA_UTIL_IBV_CONTEXT_REMOTE, &context));
	MUST(!rpma_peer_new(context, &peer) && !rpma_mr_reg(peer, memory, sizeof memory, USAGE | RPMA_MR_USAGE_FLUSH_TYPE_VISIBILITY, &ours));
	MUST(!rpma_mr_get_descriptor_size(ours, &length) && !rpma_mr_get_descriptor(ours, description));
	if (serves)
		MUST(!rpma_ep_listen(peer, argv[1], "7204", &endpoint) && !rpma_ep_next_conn_req(endpoint, NULL, &request));
	else
		MUST(!rpma_conn_req_new(peer, argv[1], "7204", NULL, &request));
	struct rpma_conn_private_data data = { description, length };
	MUST(!rpma_conn_req_connect(&request, &data, &conn));
	await(conn, RPMA_CONN_ESTABLISHED);
	if (!serves) {
		for (int i = 0; i < SIZE; i++)
			memory[i] = i % 251;
		MUST(!rpma_conn_get_private_data(conn, &data) && !rpma_mr_remote_from_descriptor(data.ptr, length, &theirs));
		MUST(!rpma_write(conn, theirs, 0, ours, 0, SIZE, RPMA_F_COMPLETION_ON_ERROR, NULL));
		MUST(!rpma_flush(conn, theirs, 0, SIZE, RPMA_FLUSH_TYPE_VISIBILITY, RPMA_F_COMPLETION_ALWAYS, NULL));
		complete(conn);
		MUST(!rpma_read(conn, ours, SIZE, theirs, 0, SIZE, RPMA_F_COMPLETION_ALWAYS, NULL));
		complete(conn);
		MUST(!memcmp(memory, memory + SIZE, SIZE) && !rpma_conn_disconnect(conn));
	}
	await(conn, RPMA_CONN_CLOSED);
	MUST(memory[SIZE - 1] == (char)((SIZE - 1) % 251) && (!serves || !rpma_conn_disconnect(conn)));
}
