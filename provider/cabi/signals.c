/*
 * Keeps the Go runtime from installing signal handlers: the process is not ours. Its handlers
 * would swallow the program's SIGURG, which a Go program needs to preempt itself, and would stay
 * behind in a forked child where the runtime is dead. The engine is linked with --wrap=sigaction,
 * so only the runtime's own calls come here.
 *
 * With GOTRACEBACK set it may still catch faults, so that a crash in the engine prints its stacks.
 */
#include <signal.h>
#include <stdlib.h>

int __real_sigaction(int number, const struct sigaction *action, struct sigaction *old);

__attribute__((visibility("hidden"))) int __wrap_sigaction(int number, const struct sigaction *action,
							   struct sigaction *old)
{
	int fault = number == SIGSEGV || number == SIGBUS || number == SIGFPE;

	return __real_sigaction(number, fault && getenv("GOTRACEBACK") ? action : NULL, old);
}
