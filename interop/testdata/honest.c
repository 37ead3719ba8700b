/* Listens on rdma_cm port 4000 and takes no request, while new QPs keep carrying checked data. */
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include "pair.h"

int main(void)
{
	struct pair p = open_pair(1 << 17);
	struct rdma_cm_id *listener;

	MUST(!rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&(struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(4000) }));
	MUST(!rdma_listen(listener, 0));
	for (;; usleep(20000)) {
		for (int i = 0; i < 2; i++)
			MUST(!ibv_modify_qp(p.qp[i], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
		for (int i = 0; i < 2; i++)
			aim(p.qp[i], address_of(&p, 1 - i));
		for (int i = 0; i < 100; i++)
			copy_once(&p, 1 << 16);
		fputs("progress\n", stderr);
	}
}
