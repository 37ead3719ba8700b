/*
 * Fits the Go runtime into a process that is not ours. The engine is linked with --wrap for these
 * two functions, so only the runtime's own calls come here.
 */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>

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
 * A thread inherits its maker's timer slack. The runtime's second thread is its monitor, which
 * with the usual slack wakes so often that a spinning program's p99 triples. The others must not
 * have its slack: they nap for microseconds while they hand goroutines over.
 */
HIDDEN int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
	enum { MONITOR = 2, MONITOR_SLACK_NS = 4000000, USUAL_SLACK_NS = 50000 };
	static int made;
	int own = prctl(PR_GET_TIMERSLACK);

	prctl(PR_SET_TIMERSLACK, __atomic_add_fetch(&made, 1, __ATOMIC_RELAXED) == MONITOR ? MONITOR_SLACK_NS + 0UL : USUAL_SLACK_NS);
	int rc = __real_pthread_create(thread, attr, run, argument);
	prctl(PR_SET_TIMERSLACK, (unsigned long)own);
	return rc;
}
