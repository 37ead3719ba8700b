/* A library that uses verbs, rdma_cm, sysfs and signals. opener.c runs it. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <unistd.h>

#include "pair.h"

static struct pair p;
static int devices;

/* A table of functions is bound in another way than calls are. */
static struct ibv_device **(*volatile list)(int *) = ibv_get_device_list;

__attribute__((constructor)) static void count_devices(void)
{
	struct ibv_device **found = list(&devices);

	if (found)
		ibv_free_device_list(found);
}

int run(void)
{
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_cm_id *id;
	struct sigaction action;

	MUST(devices == 1 && !access("/sys/class/infiniband/tcpverbs0/ports/1", R_OK));
	p = connected_pair(128);
	copy_once(&p, 64);
	MUST(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (struct sockaddr *)&at, 1000));
	puts(id->verbs->device->name);
	MUST(!rdma_destroy_id(id));
	/* libc's own function would show the front's handler. */
	MUST(!sigaction(SIGSEGV, NULL, &action) && action.sa_handler == SIG_DFL);
	return 0;
}
