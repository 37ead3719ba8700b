/* The ends of calls that refuse, make or destroy an object. */
#include <stdlib.h>

#include "front.h"

int tv_refuse(struct ibv_context *context, const char *verb, int code, const char *reason)
{
	return TV_CALL(context, refuse, tv_context(context), (char *)verb, code, (char *)reason);
}

void *tv_created(void *object, int rc)
{
	if (!rc)
		return object;
	free(object);
	errno = rc;
	return NULL;
}

int tv_destroyed(void *object, int rc)
{
	if (!rc)
		free(object);
	return rc;
}
