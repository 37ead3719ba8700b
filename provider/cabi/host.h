/* What the front does for the Go runtime. The engine finds it by name as it loads. */
#ifndef TV_HOST_H
#define TV_HOST_H

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

typedef void tv_handler(int number, siginfo_t *info, void *context);

struct tv_host {
	/* Names the handler for faults in the code from start to end. */
	void (*catch_faults)(tv_handler *handler, const void *start, const void *end);
	/* Is pthread_create, for a thread that does not keep the process alive. */
	int (*create_thread)(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument);
	/* Calls run(argument) as the whole life of one of the runtime's threads. */
	void *(*run_thread)(void *(*run)(void *), void *argument);
	/* Is told that a thread of the program's is ending, before the runtime releases it. */
	void (*end_thread)(void);
	bool (*on_valgrind)(void);
};

/* runtime.c, for the engine's Go. */
__attribute__((visibility("hidden"))) bool tv_engine_on_valgrind(void);

#endif
