/* dlopen [NAME VERSION]...: finds libibverbs as NCCL does, binds each name, and opens the device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "must.h"

#define FIND(name) ((__typeof__(name) *)dlvsym(library, #name, "IBVERBS_1.1"))

int main(int argc, char **argv)
{
	void *library = dlopen("libibverbs.so", RTLD_NOW);
	struct ibv_device_attr attr;

	MUST(library);
	for (int i = 1; i + 1 < argc; i += 2)
		if (!dlvsym(library, argv[i], argv[i + 1]))
			return fprintf(stderr, "%s\n", dlerror()), 1;
	struct ibv_device *device = FIND(ibv_get_device_list)(NULL)[0];
	struct ibv_context *context = FIND(ibv_open_device)(device);
	MUST(context && !FIND(ibv_query_device)(context, &attr) && attr.max_qp > 0 && !FIND(ibv_close_device)(context));
	puts(FIND(ibv_get_device_name)(device));
	return dlclose(library);
}
