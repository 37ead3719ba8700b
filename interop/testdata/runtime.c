/* Has the runtime collect garbage while a thread polls, and then prints the signal masks of its threads. */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <unistd.h>

#include "pair.h"

static int done;
static pid_t poller;

static void *poll_until_done(void *cq)
{
	poller = gettid();
	while (!__atomic_load_n(&done, __ATOMIC_RELAXED))
		MUST(!ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }));
	return NULL;
}

static void print_mask(int thread)
{
	char line[256];

	snprintf(line, sizeof line, "/proc/self/task/%d/status", thread);
	FILE *status = fopen(line, "r");
	while (status && fgets(line, sizeof line, status))
		if (!strncmp(line, "SigBlk", 6))
			fputs(line, stdout);
}

int main(void)
{
	struct pair p = connected_pair(64);
	pthread_t thread;

	copy_once(&p, 32);
	MUST(!pthread_create(&thread, NULL, poll_until_done, p.cq));
	for (int i = 0; i < 100; i++)
		MUST(!ibv_close_device(open_pair(8).context));
	__atomic_store_n(&done, 1, __ATOMIC_RELAXED);
	MUST(!pthread_join(thread, NULL));
	DIR *threads = opendir("/proc/self/task");
	for (struct dirent *entry; (entry = readdir(threads));) {
		int id = atoi(entry->d_name);

		if (id && id != getpid() && id != poller)
			print_mask(id);
	}
}
