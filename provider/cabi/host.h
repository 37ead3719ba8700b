/* What the front does for the Go runtime. The engine finds it by name as it loads. */
#ifndef TV_HOST_H
#define TV_HOST_H

#include <signal.h>

typedef void tv_handler(int number, siginfo_t *info, void *context);

struct tv_host {
	/* Names the handler for faults in the code from start to end. */
	void (*catch_faults)(tv_handler *handler, const void *start, const void *end);
	/* Calls run(argument) as the whole life of one of the runtime's threads. */
	void *(*run_thread)(void *(*run)(void *), void *argument);
};

#endif
