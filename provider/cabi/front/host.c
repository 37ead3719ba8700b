/* Keeps the Go runtime's threads out of the program's way. */
#include <dlfcn.h>

#include "objects.h"
#include "signals.h"

TV_THREAD bool tv_runtime_thread;

/*
 * glibc calls exit in the thread that takes its count of threads to 0, so the runtime's stay out of
 * the count. It names the count for debuggers: as an export from 2.34, and before that in libpthread's file.
 */
static unsigned stand_in = 1, *thread_count = &stand_in;

void tv_find_thread_count(void)
{
	static const char name[] = "__nptl_nthreads";

	if (thread_count != &stand_in)
		return;
	unsigned *found = dlsym(RTLD_DEFAULT, name);
	if (!found)
		dlerror();
	thread_count = found ?: tv_unexported("libpthread.so.0", name) ?: &stand_in;
}

/* At 0 the exit handlers are running, and the count must not get there again. */
static void count_one_more(void)
{
	if (!__atomic_fetch_add(thread_count, 1, __ATOMIC_SEQ_CST))
		__atomic_fetch_add(thread_count, 1, __ATOMIC_SEQ_CST);
}

static void *end_at_once(void *unused)
{
	return unused;
}

static int create_thread(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
	pthread_t last;

	count_one_more();
	int rc = pthread_create(thread, attr, run, argument);
	tv_guard_setxid();
	/* If the program's last thread ended meanwhile, another must end in its place. */
	if (!__atomic_sub_fetch(thread_count, rc ? 1 : 2, __ATOMIC_SEQ_CST) && thread_count != &stand_in &&
	    pthread_create(&last, NULL, end_at_once, NULL))
		_exit(0);
	return rc;
}

static void *run_thread(void *(*run)(void *), void *argument)
{
	tv_mask(SIG_SETMASK, TV_ALL_SIGNALS);
	tv_runtime_thread = true;
	tv_place = TV_IN_GO;
	tv_arm_reblock();
	tv_claim_thread_table();
	tv_mute_valgrind(true);
	void *result = run(argument);
	tv_mute_valgrind(false);
	count_one_more(); /* for glibc to take off */
	return result;
}

TV_EXPORT const struct tv_host tv_host = { tv_catch_faults, create_thread, run_thread, tv_end_thread, tv_on_valgrind };
