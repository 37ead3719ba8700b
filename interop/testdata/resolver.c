/* Resolves an IPv4 address, and then waits for one request at rping's port. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include "must.h"

int main(int argc, char **argv)
{
	struct sockaddr_in here = { .sin_family = AF_INET, .sin_port = htons(7174) }, peer = here;
	struct rdma_cm_id *resolver, *listener;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;

	MUST(channel && argc == 2 && inet_pton(AF_INET, argv[1], &peer.sin_addr) == 1);
	MUST(!rdma_create_id(NULL, &resolver, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(resolver, NULL, (struct sockaddr *)&peer, 2000));
	MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&here));
	MUST(!rdma_listen(listener, 1));
	MUST(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_CONNECT_REQUEST);
	return 0;
}
