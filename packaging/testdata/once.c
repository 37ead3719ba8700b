/* Moves data on the device, and checks it. */
#include "../../interop/testdata/pair.h"

int main(void)
{
	enum { SIZE = 1 << 20 };
	struct pair p = connected_pair(2 * SIZE);

	copy_once(&p, SIZE);
	puts(ibv_get_device_name(p.context->device));
	return ibv_close_device(p.context);
}
