/*
 * Fits the Go runtime into a process that is not ours. The engine is linked with --wrap for these
 * two functions, so only the runtime's own calls come here.
 */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <ucontext.h>

#define HIDDEN __attribute__((visibility("hidden")))

int __real_sigaction(int number, const struct sigaction *action, struct sigaction *old);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument);

/*
 * The runtime installs no handlers. They would swallow the program's SIGURG, which a Go program
 * needs to preempt itself, and would stay behind in a forked child where the runtime is dead.
 * With GOTRACEBACK set it may still catch faults, so that a crash in the engine prints its stacks.
 */
HIDDEN int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	int fault = number == SIGSEGV || number == SIGBUS || number == SIGFPE;

	return __real_sigaction(number, fault && getenv("GOTRACEBACK") ? action : NULL, old);
}

/*
 * Each thread of the runtime unblocks a few signals as it starts, SIGCHLD and SIGPROF among them,
 * and would then take the program's. SIGSTKFLT, which Linux never sends, is one of the few. So one
 * is left pending on the thread: it arrives at that very moment, and blocks the others again.
 */
static void block_again(int number, siginfo_t *info, void *context)
{
	sigset_t *mask = &((ucontext_t *)context)->uc_sigmask;

	(void)number, (void)info;
	sigaddset(mask, SIGCHLD);
	sigaddset(mask, SIGPROF);
	sigaddset(mask, SIGRTMIN);
}

struct start {
	void *(*run)(void *), *argument;
	unsigned long slack;
};

static void *start_thread(void *allocated)
{
	struct sigaction action = { .sa_sigaction = block_again, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART };
	struct start start = *(struct start *)allocated;

	free(allocated);
	prctl(PR_SET_TIMERSLACK, start.slack);
	sigfillset(&action.sa_mask);
	if (!__real_sigaction(SIGSTKFLT, &action, NULL))
		pthread_kill(pthread_self(), SIGSTKFLT);
	return start.run(start.argument);
}

/*
 * The runtime's second thread is its monitor, which with the usual timer slack wakes so often that
 * a spinning program's p99 triples. The others must keep the usual: they nap for microseconds while
 * they hand goroutines over.
 */
HIDDEN int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
	enum { MONITOR = 2, MONITOR_SLACK_NS = 4000000, USUAL_SLACK_NS = 50000 };
	static int made;
	struct start *start = malloc(sizeof *start);

	if (!start)
		return EAGAIN;
	*start = (struct start){ run, argument, __atomic_add_fetch(&made, 1, __ATOMIC_RELAXED) == MONITOR ? MONITOR_SLACK_NS : USUAL_SLACK_NS };
	int rc = __real_pthread_create(thread, attr, start_thread, start);
	if (rc)
		free(start);
	return rc;
}
