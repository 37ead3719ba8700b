/*
 * opener FLAGS WHAT LIBRARY [ARG...]: opens a library, and is linked with no libibverbs. WHAT is "verbs" to take
 * each verb from it by hand, "plugin" to run plugin.c, or "through" to have a library of this same code go on.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

static void *library;

/* Half are found as NCCL does it, and half as ctypes does. */
#define PLAIN(name) ((__typeof__(name) *)dlsym(library, #name))
#define VERSIONED(name) ((__typeof__(name) *)dlvsym(library, #name, "IBVERBS_1.1"))
#undef ibv_reg_mr
#define ibv_get_device_list VERSIONED(ibv_get_device_list)
#define ibv_free_device_list PLAIN(ibv_free_device_list)
#define ibv_open_device PLAIN(ibv_open_device)
#define ibv_alloc_pd VERSIONED(ibv_alloc_pd)
#define ibv_create_comp_channel PLAIN(ibv_create_comp_channel)
#define ibv_create_cq VERSIONED(ibv_create_cq)
#define ibv_reg_mr PLAIN(ibv_reg_mr)
#define ibv_create_qp VERSIONED(ibv_create_qp)
#define ibv_query_gid PLAIN(ibv_query_gid)
#define ibv_modify_qp VERSIONED(ibv_modify_qp)

#include "pair.h"

int main(int argc, char **argv)
{
	static struct pair p;

	MUST(argc >= 4);
	int flags = (strstr(argv[1], "lazy") ? RTLD_LAZY : RTLD_NOW) | (strstr(argv[1], "global") ? RTLD_GLOBAL : 0) |
		    (strstr(argv[1], "deep") ? RTLD_DEEPBIND : 0);
	/* What was done for a library must hold when it is opened again. */
	for (int i = 0; i < 2; i++) {
		MUST(!library || !dlclose(library));
		if (!(library = dlopen(argv[3], flags)))
			return fprintf(stderr, "%s\n", dlerror()), 1;
		MUST(!dlerror());
	}
	if (!strcmp(argv[2], "through"))
		return ((int (*)(int, char **))dlsym(library, "run_with"))(argc - 3, argv + 3);
	if (!strcmp(argv[2], "plugin"))
		return ((int (*)(void))dlsym(library, "run"))();
	p = connected_pair(128);
	copy_once(&p, 64);
	puts(p.context->device->name);
	return 0;
}
