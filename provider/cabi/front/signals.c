/* The program's signal actions. It sees what it set, while the kernel has tv_on_signal. */
#include <pthread.h>
#include <time.h>

#include "signals.h"

/* The lock is taken with all signals blocked. It guards the rest, and the kernel's actions. */
static bool locked;
static struct sigaction actions[NSIG]; /* right for each signal for which the kernel has tv_on_signal */
static int sigprof_borrowers;

/* The process that the actions describe, if any. A child of vfork shares them but has its own. */
static pid_t owner;

/* The kernel's struct sigaction. */
struct raw_action {
	tv_handler *handler;
	unsigned long flags;
	void (*restorer)(void);
	tv_signals mask;
};

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	return TV_REAL(sigaction)(number, action, old);
}

/* Looks libc's function up early, because dlsym is not safe where sigaction is. */
__attribute__((constructor)) static void find_sigaction(void)
{
	real_sigaction(SIGSEGV, NULL, NULL);
}

static bool guarding(void)
{
	pid_t pid = __atomic_load_n(&owner, __ATOMIC_SEQ_CST);

	return pid && pid == getpid();
}

static tv_signals lock(void)
{
	tv_signals mask = tv_mask(SIG_SETMASK, TV_ALL_SIGNALS);

	while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE))
		syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = 1000 }, NULL); /* the holder's priority may be lower */
	return mask;
}

static void unlock(tv_signals mask)
{
	__atomic_clear(&locked, __ATOMIC_RELEASE);
	tv_mask(SIG_SETMASK, mask);
}

static int get(int number, struct sigaction *action)
{
	int rc = real_sigaction(number, NULL, action);

	if (!rc && action->sa_sigaction == tv_on_signal)
		*action = actions[number];
	return rc;
}

static int set(int number, const struct sigaction *action)
{
	struct sigaction real = *action;
	bool caught = tv_is_caught(action);

	if (caught || TV_SIGNAL(number) & TV_FAULTS || (number == SIGPROF && sigprof_borrowers)) {
		real.sa_sigaction = tv_on_signal;
		real.sa_flags = (real.sa_flags & ~(SA_RESETHAND | SA_NODEFER)) | SA_SIGINFO | SA_ONSTACK | (caught ? 0 : SA_RESTART);
		tv_set_signals(&real.sa_mask, TV_ALL_SIGNALS);
	}
	int rc = real_sigaction(number, &real, NULL);
	if (!rc && action->sa_sigaction != tv_on_signal)
		actions[number] = *action;
	return rc;
}

TV_EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction wanted, was;
	int rc;

	if (action)
		wanted = *action;
	if (guarding()) {
		tv_signals mask = lock();
		rc = get(number, &was) ?: action ? set(number, &wanted) : 0;
		unlock(mask);
	} else {
		rc = get(number, &was) ?: action ? real_sigaction(number, &wanted, NULL) : 0;
		if (!rc && action && guarding()) /* another thread has just loaded the engine */
			rc = sigaction(number, &wanted, NULL);
	}
	if (!rc && old)
		*old = was;
	return rc;
}

struct sigaction tv_take_action(int number)
{
	bool ours = guarding();
	tv_signals mask = ours ? lock() : 0;
	struct sigaction action = actions[number], reset = action;

	reset.sa_handler = SIG_DFL;
	if (action.sa_flags & SA_RESETHAND && action.sa_handler != SIG_IGN)
		ours ? set(number, &reset) : real_sigaction(number, &reset, NULL);
	if (ours)
		unlock(mask);
	return action;
}

void tv_surrender(int number)
{
	syscall(SYS_rt_sigaction, number, &(struct raw_action){ 0 }, NULL, sizeof(tv_signals));
}

void tv_borrow_sigprof(int change)
{
	struct sigaction action;
	tv_signals mask = lock();

	sigprof_borrowers += change;
	if (!get(SIGPROF, &action))
		set(SIGPROF, &action);
	unlock(mask);
}

bool tv_guard_cancellation(void)
{
	struct raw_action raw = { 0 };
	tv_signals mask = lock();

	syscall(SYS_rt_sigaction, TV_SIGCANCEL, NULL, &raw, sizeof raw.mask);
	bool caught = (uintptr_t)raw.handler > (uintptr_t)SIG_IGN;
	if (caught && raw.handler != tv_on_signal) {
		actions[TV_SIGCANCEL] = (struct sigaction){ .sa_sigaction = raw.handler, .sa_flags = raw.flags & ~SA_ONSTACK };
		raw = (struct raw_action){ tv_on_signal, raw.flags | SA_ONSTACK, raw.restorer, TV_ALL_SIGNALS };
		syscall(SYS_rt_sigaction, TV_SIGCANCEL, &raw, NULL, sizeof raw.mask);
	}
	unlock(mask);
	return caught;
}

void tv_guard_setxid(void)
{
	struct raw_action raw;

	if (!syscall(SYS_rt_sigaction, TV_SIGSETXID, NULL, &raw, sizeof raw.mask) && (uintptr_t)raw.handler > (uintptr_t)SIG_IGN) {
		raw.flags |= SA_ONSTACK;
		raw.mask = TV_ALL_SIGNALS;
		syscall(SYS_rt_sigaction, TV_SIGSETXID, &raw, NULL, sizeof raw.mask);
	}
}

/* The child of a fork has no engine, so it gets the program's own actions and mask back. */
static void stand_down(void)
{
	struct sigaction real;

	owner = 0;
	locked = false;
	sigprof_borrowers = 0;
	tv_mask(SIG_BLOCK, tv_lifted);
	tv_lifted = 0;
	for (int number = 1; number < NSIG; number++)
		if (number != TV_SIGCANCEL && number != TV_SIGSETXID && !real_sigaction(number, NULL, &real) &&
		    real.sa_sigaction == tv_on_signal)
			real_sigaction(number, &actions[number], NULL);
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, stand_down);
}

void tv_guard_handlers(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct sigaction action;
	int saved = errno;

	pthread_once(&once, watch_forks);
	tv_signals mask = lock();
	__atomic_store_n(&owner, getpid(), __ATOMIC_SEQ_CST);
	/* Setting an action that ignores a signal would discard a pending one. */
	for (int number = 1; number < NSIG; number++)
		if (!get(number, &action) && (tv_is_caught(&action) || TV_SIGNAL(number) & TV_FAULTS))
			set(number, &action);
	unlock(mask);
	tv_guard_cancellation();
	errno = saved;
}
