/* A library for workers.py. */
#include "pair.h"

int copy(int size)
{
	struct pair p = connected_pair(2 * size);

	copy_once(&p, size);
	MUST(!ibv_close_device(p.context));
	return size;
}
