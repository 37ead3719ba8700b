/* The older ways to set an action. libc's own would go round our sigaction. */
#include "signals.h"

#define ALIAS(name, of) TV_EXPORT __typeof__(of) tv_##name __asm__(#name) __attribute__((alias(#of), nothrow, leaf))

static tv_signals interrupting; /* what siginterrupt has asked for */

static sighandler_t install(int number, sighandler_t handler, int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = flags }, old;

	if (handler == SIG_ERR) {
		errno = EINVAL;
		return SIG_ERR;
	}
	return sigaction(number, &action, &old) ? SIG_ERR : old.sa_handler;
}

TV_EXPORT sighandler_t signal(int number, sighandler_t handler)
{
	bool interrupts = number > 0 && number < NSIG && __atomic_load_n(&interrupting, __ATOMIC_RELAXED) & TV_SIGNAL(number);

	return install(number, handler, interrupts ? 0 : SA_RESTART);
}
ALIAS(bsd_signal, signal);
ALIAS(ssignal, signal);

TV_EXPORT sighandler_t sysv_signal(int number, sighandler_t handler)
{
	return install(number, handler, SA_RESETHAND | SA_NODEFER);
}
ALIAS(__sysv_signal, sysv_signal);

TV_EXPORT int sigignore(int number)
{
	return install(number, SIG_IGN, 0) == SIG_ERR ? -1 : 0;
}

TV_EXPORT int siginterrupt(int number, int interrupts)
{
	struct sigaction action;

	if (sigaction(number, NULL, &action))
		return -1;
	if (interrupts) {
		__atomic_or_fetch(&interrupting, TV_SIGNAL(number), __ATOMIC_RELAXED);
		action.sa_flags &= ~SA_RESTART;
	} else {
		__atomic_and_fetch(&interrupting, ~TV_SIGNAL(number), __ATOMIC_RELAXED);
		action.sa_flags |= SA_RESTART;
	}
	return sigaction(number, &action, NULL);
}

TV_EXPORT sighandler_t sigset(int number, sighandler_t handler)
{
	struct sigaction old;
	sigset_t one, mask;

	sigemptyset(&one);
	if (sigaddset(&one, number) || sigaction(number, handler == SIG_HOLD ? NULL : &(struct sigaction){ .sa_handler = handler }, &old) ||
	    sigprocmask(handler == SIG_HOLD ? SIG_BLOCK : SIG_UNBLOCK, &one, &mask))
		return SIG_ERR;
	return sigismember(&mask, number) ? SIG_HOLD : old.sa_handler;
}
