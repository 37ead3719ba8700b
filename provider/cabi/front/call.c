/* A thread's first call into the engine, and the ends of calls that make or destroy an object. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "front.h"

/*
 * The program's handlers run on this stack (see signals.c). The 32 KiB that Go would give them is
 * too little for one that calls printf or exit. Only the pages that are used take memory.
 */
enum { SIGNAL_STACK = 1 << 20, GUARD = 1 << 16 };

__thread volatile unsigned char tv_place;

static pthread_key_t signal_stack;
static bool have_key;

static void free_signal_stack(void *memory)
{
	stack_t now, off = { .ss_flags = SS_DISABLE };

	sigaltstack(NULL, &now);
	if (now.ss_sp != (char *)memory + GUARD || !sigaltstack(&off, NULL))
		munmap(memory, GUARD + SIGNAL_STACK);
}

static void make_key(void)
{
	have_key = !pthread_key_create(&signal_stack, free_signal_stack);
}

/* If this fails, the thread gets Go's own signal stack. */
static void give_signal_stack(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	stack_t stack;

	pthread_once(&once, make_key);
	if (!have_key || sigaltstack(NULL, &stack) || !(stack.ss_flags & SS_DISABLE))
		return;
	char *memory = mmap(NULL, GUARD + SIGNAL_STACK, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);
	if (memory == MAP_FAILED)
		return;
	mprotect(memory, GUARD, PROT_NONE);
	pthread_setspecific(signal_stack, memory);
	sigaltstack(&(stack_t){ .ss_sp = memory + GUARD, .ss_size = SIGNAL_STACK }, NULL);
}

int tv_enter_slowly(void)
{
	sigset_t mask;
	int cancel;

	/* Only a signal handler can find its thread inside Go, and Go cannot be entered twice. */
	if (tv_place == TV_IN_GO)
		return EDEADLK;
	give_signal_stack();
	tv_place = TV_IN_GO;

	/* When Go adopts a thread it unblocks some signals for good, SIGCHLD among them. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	pthread_sigmask(SIG_SETMASK, NULL, &mask);
	tv_engine.attach();
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	pthread_setcancelstate(cancel, NULL);
	return 0;
}

int tv_refuse(struct ibv_context *context, const char *verb, int code, const char *reason)
{
	return TV_CALL(context, refuse, tv_context(context), (char *)verb, code, (char *)reason);
}

void *tv_created(void *object, int rc)
{
	if (!rc)
		return object;
	free(object);
	errno = rc;
	return NULL;
}

int tv_destroyed(void *object, int rc)
{
	if (!rc)
		free(object);
	return rc;
}
