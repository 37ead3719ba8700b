/* Children use an inherited context, and exit or close it. Only the last two leave something of their own. */
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

static void use(struct ibv_context *context, int tidy, int closes)
{
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_pd *pd = ibv_alloc_pd(context);

	MUST(cq && pd);
	MUST(!tidy || (!ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd)));
	MUST(!closes || !ibv_close_device(context));
	exit(0);
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *gone = ibv_alloc_pd(context), *pd = ibv_alloc_pd(context);
	struct ibv_pd *parent = ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd });
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	int status;

	MUST(parent && cq && !ibv_dealloc_pd(gone));
	for (int i = 0; i < 4; i++) {
		if (!fork())
			use(context, i < 2, i % 2);
		MUST(wait(&status) > 0 && !status);
	}
	MUST(!ibv_destroy_cq(cq) && !ibv_dealloc_pd(parent) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}
