/* A real-time thread polls on the one core that the device's threads have. The kernel kills it if it never lets them run. */
#define _GNU_SOURCE
#include <sched.h>
#include <sys/resource.h>

#include "pair.h"

int main(void)
{
	cpu_set_t one = { 0 };

	CPU_SET(sched_getcpu(), &one);
	MUST(!sched_setaffinity(0, sizeof one, &one));
	struct pair p = connected_pair(2000);
	MUST(!setrlimit(RLIMIT_RTTIME, &(struct rlimit){ 200000, 200000 }));
	if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }))
		return puts("not allowed"), 0;
	for (int i = 0; i < 10; i++)
		copy_once(&p, 1000);
	return 0;
}
