/*
 * Keeps the program's signal handlers off Go's stacks. A goroutine's stack is a few kilobytes, so
 * a handler without SA_ONSTACK that fires while its thread is in Go overwrites a neighbour's.
 */
#include <signal.h>

#include "front.h"

static bool guarding;

static bool needs_flag(const struct sigaction *action)
{
	return __atomic_load_n(&guarding, __ATOMIC_SEQ_CST) && !(action->sa_flags & SA_ONSTACK) &&
	       action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void guard(int number)
{
	struct sigaction action;
	int saved = errno;

	if (!TV_REAL(sigaction)(number, NULL, &action) && needs_flag(&action)) {
		action.sa_flags |= SA_ONSTACK;
		TV_REAL(sigaction)(number, &action, NULL);
	}
	errno = saved;
}

void tv_guard_handlers(void)
{
	__atomic_store_n(&guarding, true, __ATOMIC_SEQ_CST);
	for (int number = 1; number < NSIG; number++)
		guard(number);
}

TV_EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction guarded;

	if (action && needs_flag(action)) {
		guarded = *action;
		guarded.sa_flags |= SA_ONSTACK;
		action = &guarded;
	}
	return TV_REAL(sigaction)(number, action, old);
}

/* The spellings of signal differ in their flags, which libc knows best. */
#define WRAP_SIGNAL(name) \
	TV_EXPORT sighandler_t tv_##name(int, sighandler_t) __asm__(#name); \
	sighandler_t tv_##name(int number, sighandler_t handler) \
	{ \
		static void *found; \
		sighandler_t old = ((__typeof__(signal) *)tv_real(&found, #name))(number, handler); \
		if (__atomic_load_n(&guarding, __ATOMIC_SEQ_CST)) \
			guard(number); \
		return old; \
	}

WRAP_SIGNAL(signal)
WRAP_SIGNAL(bsd_signal)
WRAP_SIGNAL(sysv_signal)
WRAP_SIGNAL(__sysv_signal)
WRAP_SIGNAL(sigset)
