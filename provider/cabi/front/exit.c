/*
 * Sends held acknowledgements when the program exits, so that the peer's last request succeeds.
 *
 * The exiting thread may be in a signal handler that interrupted Go, so it never calls the engine.
 * It wakes a goroutine through a futex and waits for a bounded time.
 */
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "front.h"

enum { WAIT_SECONDS = 2 };

static struct tv_exit words;
static pid_t owner;
static __typeof__(_exit) *real_exit;

struct tv_exit *tv_watch_exit(void)
{
	words = (struct tv_exit){ 0 };
	owner = getpid();
	return &words;
}

bool tv_is_owner(void)
{
	return tv_loaded() && getpid() == owner;
}

__attribute__((destructor)) static void flush(void)
{
	struct timespec deadline;

	if (!tv_is_owner())
		return;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	deadline.tv_sec += WAIT_SECONDS;
	__atomic_store_n(&words.asked, 1, __ATOMIC_RELEASE);
	syscall(SYS_futex, &words.asked, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
	while (!__atomic_load_n(&words.done, __ATOMIC_ACQUIRE))
		if (syscall(SYS_futex, &words.done, FUTEX_WAIT_BITSET_PRIVATE, 0, &deadline, NULL,
			    FUTEX_BITSET_MATCH_ANY) && errno != EINTR)
			break;
}

/* Looked up early, because dlsym is not safe where _exit is. */
__attribute__((constructor)) static void find_exit(void)
{
	real_exit = TV_REAL(_exit);
}

TV_EXPORT void _exit(int status)
{
	flush();
	if (real_exit)
		real_exit(status);
	for (;;)
		syscall(SYS_exit_group, status);
}

TV_EXPORT void _Exit(int status)
{
	_exit(status);
}
