/* An event goes with its id, and leaves its channel with nothing to read. */
#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include "must.h"

int main(void)
{
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	MUST(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (struct sockaddr *)&at, 1000));
	struct pollfd readable = { .fd = channel->fd, .events = POLLIN };
	MUST(poll(&readable, 1, -1) == 1 && !rdma_destroy_id(id) && poll(&readable, 1, 0) == 0);
}
