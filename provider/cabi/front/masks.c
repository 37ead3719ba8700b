/* The program's signal masks. A thread that calls verbs has faults unblocked, but sees what it set. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "signals.h"

TV_THREAD volatile tv_signals tv_lifted;
TV_THREAD volatile struct tv_wait tv_wait;

void tv_block_faults_again(void)
{
	if (tv_lifted && tv_place != TV_IN_GO) {
		tv_mask(SIG_BLOCK, tv_lifted);
		tv_lifted = 0;
		tv_recheck();
	}
}

TV_EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *old)
{
	bool blocks_faults = set && how != SIG_UNBLOCK && tv_signals_of(set) & TV_FAULTS;

	tv_block_faults_again();
	int rc = TV_REAL(pthread_sigmask)(how, set, old);
	if (blocks_faults)
		tv_recheck();
	return rc;
}

TV_EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *old)
{
	return tv_result(pthread_sigmask(how, set, old)) ? -1 : 0;
}

/* Looks libc's function up early, because dlsym is not safe where these are. */
__attribute__((constructor)) static void find_sigmask(void)
{
	pthread_sigmask(SIG_BLOCK, NULL, NULL);
}

/* A context has a mask of its own. */
static void before_switch(const ucontext_t *to)
{
	tv_block_faults_again();
	if (tv_signals_of(&to->uc_sigmask) & TV_FAULTS)
		tv_recheck();
}

TV_EXPORT int setcontext(const ucontext_t *to)
{
	before_switch(to);
	return TV_REAL(setcontext)(to);
}

TV_EXPORT int swapcontext(ucontext_t *from, const ucontext_t *to)
{
	before_switch(to);
	int rc = TV_REAL(swapcontext)(from, to);
	/* A coroutine that returns comes back through libc's own setcontext. */
	if (tv_signals_of(&from->uc_sigmask) & TV_FAULTS)
		tv_recheck();
	return rc;
}

/* A handler that ends one of these waits inherits the wait's mask, which its context does not show. */
#define WRAP_WAIT(name, parameters, ...) \
	static void *real_##name; \
	__attribute__((constructor)) static void find_##name(void) \
	{ \
		tv_real(&real_##name, #name); \
	} \
	TV_EXPORT int name parameters \
	{ \
		__auto_type real = (int(*) parameters)tv_real(&real_##name, #name); \
		tv_wait = (struct tv_wait){ mask, mask ? tv_signals_of(mask) : 0 }; \
		int rc = real(__VA_ARGS__); \
		tv_wait.masked = false; \
		return rc; \
	}

#pragma GCC diagnostic ignored "-Wnonnull-compare" /* only sigsuspend must have a mask */
WRAP_WAIT(sigsuspend, (const sigset_t *mask), mask)
WRAP_WAIT(ppoll, (struct pollfd *fds, nfds_t n, const struct timespec *limit, const sigset_t *mask), fds, n, limit, mask)
WRAP_WAIT(pselect, (int n, fd_set *in, fd_set *out, fd_set *odd, const struct timespec *limit, const sigset_t *mask), n, in,
	  out, odd, limit, mask)
WRAP_WAIT(epoll_pwait, (int fd, struct epoll_event *events, int n, int limit, const sigset_t *mask), fd, events, n, limit, mask)
