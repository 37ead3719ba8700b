/* polling COUNT: one thread polls for both ends of a link. It calls getppid before and after the messages that count. */
#include <unistd.h>

#include "pair.h"

static void exchange(struct pair *p, long count)
{
	while (count--) {
		post_receive(p->qp[1]);
		MUST(!post(p, IBV_WR_SEND, 0, 0, 0));
		MUST(next(p->cq).status == IBV_WC_SUCCESS && next(p->cq).status == IBV_WC_SUCCESS);
	}
}

int main(int argc, char **argv)
{
	struct pair p = connected_pair(8);

	MUST(argc == 2);
	exchange(&p, 1000);
	getppid();
	exchange(&p, atol(argv[1]));
	getppid();
	return 0;
}
