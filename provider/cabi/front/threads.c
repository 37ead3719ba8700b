/* Readies the program's threads to call the engine. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "context.h"
#include "signals.h"

/* Handlers that asked for SA_ONSTACK may run on this stack. Only the pages that are used take memory. */
enum { SIGNAL_STACK = 1 << 20, GUARD = 1 << 16 };

TV_THREAD volatile unsigned char tv_place;

static TV_THREAD char *signal_stack; /* ours, above its guard */
static TV_THREAD bool ending;
static pthread_key_t thread_end;
static bool have_key;

static int real_sigaltstack(const stack_t *stack, stack_t *old)
{
	return syscall(SYS_sigaltstack, stack, old);
}

/* Returns false if a handler is running on it. */
static bool take_signal_stack(void)
{
	stack_t now = { 0 };

	real_sigaltstack(NULL, &now);
	return now.ss_sp != signal_stack || !real_sigaltstack(&(stack_t){ .ss_flags = SS_DISABLE }, NULL);
}

/* Gives back all that the thread's verbs have taken. */
static void detach(void)
{
	if (tv_place == TV_IN_GO || (tv_place == TV_NEW_THREAD && !signal_stack))
		return;
	tv_signals mask = tv_mask(SIG_SETMASK, TV_ALL_SIGNALS);
	bool attached = tv_place != TV_NEW_THREAD;

	tv_place = TV_IN_GO;
	tv_free_standby();
	if (attached)
		tv_detach_engine();
	tv_place = TV_NEW_THREAD;
	if (signal_stack && take_signal_stack())
		munmap(signal_stack - GUARD, GUARD + SIGNAL_STACK);
	signal_stack = NULL;
	/* Valgrind goes on delivering signals to a stack that has been taken away. */
	if (!tv_on_valgrind())
		tv_mask(SIG_SETMASK, mask);
}

/* A later destructor may call a verb in libc's last round. So from now on, each verb detaches as it returns. */
void tv_end_thread(void)
{
	ending = true;
	detach();
}

static void on_thread_end(void *unused)
{
	(void)unused;
	tv_end_thread();
}

static void make_key(void)
{
	have_key = !pthread_key_create(&thread_end, on_thread_end);
}

static void watch_thread(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, make_key);
	if (have_key)
		pthread_setspecific(thread_end, &thread_end);
}

struct start {
	void *(*run)(void *), *argument;
};

static void *start_watched(void *allocated)
{
	struct start start = *(struct start *)allocated;

	free(allocated);
	watch_thread();
	return start.run(start.argument);
}

/* A thread's very first verb may be in that last round, so each that could call one is watched from its start. */
TV_EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
	struct start *start = tv_loaded() && tv_place != TV_IN_GO ? malloc(sizeof *start) : NULL;

	tv_block_faults_again();
	if (!start)
		return TV_REAL(pthread_create)(thread, attr, run, argument);
	*start = (struct start){ run, argument };
	int rc = TV_REAL(pthread_create)(thread, attr, start_watched, start);
	if (rc)
		free(start);
	return rc;
}

char *tv_map_stack(size_t size, size_t guard)
{
	char *memory = mmap(NULL, guard + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);

	if (memory == MAP_FAILED)
		return NULL;
	mprotect(memory, guard, PROT_NONE);
	return memory + guard;
}

static int give_signal_stack(void)
{
	if (!signal_stack && !(signal_stack = tv_map_stack(SIGNAL_STACK, GUARD)))
		return ENOMEM;
	return real_sigaltstack(&(stack_t){ .ss_sp = signal_stack, .ss_size = SIGNAL_STACK }, NULL) ? errno : 0;
}

/* The program sees no signal stack but its own. */
TV_EXPORT int sigaltstack(const stack_t *stack, stack_t *old)
{
	int rc = real_sigaltstack(stack, old);

	if (stack)
		tv_recheck();
	if (!rc && old && old->ss_sp == signal_stack && !(old->ss_flags & SS_ONSTACK))
		*old = (stack_t){ .ss_flags = SS_DISABLE };
	return rc;
}

static void attach(void)
{
	int cancel;

	watch_thread();
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	tv_arm_reblock();
	tv_engine.attach();
	tv_disarm_reblock();
	pthread_setcancelstate(cancel, NULL);
}

int tv_enter_slowly(void)
{
	stack_t stack = { 0 };

	/* Only a signal handler can find its thread inside Go, and Go cannot be entered twice. */
	if (tv_place == TV_IN_GO)
		return EDEADLK;
	tv_signals mask = tv_mask(SIG_SETMASK, TV_ALL_SIGNALS);
	real_sigaltstack(NULL, &stack);
	int rc = stack.ss_flags & SS_DISABLE ? give_signal_stack() : 0;
	if (!rc) {
		bool is_new = tv_place == TV_NEW_THREAD;
		tv_place = TV_IN_GO;
		tv_mute_valgrind(true);
		if (is_new)
			attach();
		if (ending)
			tv_hold(0);
		/* The kernel ends a process that faults with the signal blocked. */
		tv_lifted |= mask & TV_FAULTS;
		mask &= ~TV_FAULTS;
		/*
		 * With the thread on a goroutine's stack, a signal would land on top of a calling handler.
		 * Valgrind ignores a handler's changes to its context, so there none can hold a signal.
		 */
		if (stack.ss_flags & SS_ONSTACK || tv_on_valgrind()) {
			tv_hold(TV_PATIENT & ~mask);
			mask |= TV_PATIENT;
		}
	}
	tv_mask(SIG_SETMASK, mask);
	return rc;
}

void tv_leave_slowly(void)
{
	/* Valgrind cannot follow a frame that moves, so between verbs there is no stack to move it from. */
	if (tv_on_valgrind()) {
		tv_mute_valgrind(false);
		take_signal_stack();
	}
	tv_release_signals();
	if (ending)
		detach();
}

static void *wait_for_cancellation(void *unused)
{
	for (;;)
		pause();
	return unused;
}

/*
 * glibc installs its handler in the first pthread_cancel, without SA_ONSTACK, and from 2.41 signals
 * the thread whatever it is doing. So the first to be cancelled is a thread that is in no verb.
 */
TV_EXPORT int pthread_cancel(pthread_t thread)
{
	pthread_t decoy;
	int cancel;

	if (tv_is_owner() && !tv_guard_cancellation()) {
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
		tv_signals mask = tv_mask(SIG_BLOCK, TV_PATIENT & ~TV_SIGNAL(TV_SIGCANCEL));
		if (!pthread_create(&decoy, NULL, wait_for_cancellation, NULL)) {
			TV_REAL(pthread_cancel)(decoy);
			pthread_join(decoy, NULL);
			tv_guard_cancellation();
		}
		tv_mask(SIG_SETMASK, mask);
		pthread_setcancelstate(cancel, NULL);
	}
	return TV_REAL(pthread_cancel)(thread);
}
