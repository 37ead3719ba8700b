/* Takes each signal from the kernel, and gives it to the Go runtime or to the program. */
#include "signals.h"

static struct {
	tv_handler *handler;
	uintptr_t start, end;
} runtime;

struct delivery {
	tv_handler *handler;
	tv_signals blocks; /* what the action adds to the mask */
};

/* The signal that waits for this thread's verb to return. Others wait in the kernel. */
static TV_THREAD struct {
	struct delivery delivery; /* has no handler if there is no such signal */
	siginfo_t info;
	tv_signals blocked;
} held;

TV_THREAD volatile bool tv_holding;
static TV_THREAD volatile bool reblock_armed;
static TV_THREAD struct delivery moving; /* for enter_moved, while all signals are blocked */

void tv_catch_faults(tv_handler *handler, const void *start, const void *end)
{
	/* A runtime that is dying asks for the default action. */
	if ((uintptr_t)handler <= (uintptr_t)SIG_IGN) {
		tv_surrender(SIGSEGV);
		return;
	}
	runtime.start = (uintptr_t)start;
	runtime.end = (uintptr_t)end;
	runtime.handler = handler;
}

void tv_hold(tv_signals signals)
{
	held.blocked |= signals;
	tv_holding = true;
}

/*
 * A SIGPROF is left pending on the thread. It arrives the moment that the runtime unblocks it, ahead
 * of any sent to the process, and blocks the others again. Debuggers pass SIGPROF without stopping.
 */
void tv_arm_reblock(void)
{
	tv_borrow_sigprof(1);
	reblock_armed = true;
	syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), SIGPROF);
}

void tv_disarm_reblock(void)
{
	if (reblock_armed)
		tv_mask(SIG_UNBLOCK, TV_SIGNAL(SIGPROF));
}

static void reblock(ucontext_t *context)
{
	reblock_armed = false;
	tv_set_signals(&context->uc_sigmask, tv_signals_of(&context->uc_sigmask) | ~(TV_FAULTS | TV_SIGNAL(TV_SIGSETXID)));
	tv_borrow_sigprof(-1);
}

/* Whether the interrupted instruction raised the signal, and so will raise it again. */
static bool is_fault(int number, const siginfo_t *info)
{
	return TV_SIGNAL(number) & TV_FAULTS && info->si_code > 0 && !(number == SIGBUS && info->si_code == BUS_MCEERR_AO);
}

/* Leaves the signal pending, for when tv_on_signal has returned. */
static void send_again(int number, const siginfo_t *info)
{
	if (info->si_code == SI_TKILL)
		syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), number);
	else
		kill(getpid(), number);
}

/* Shows the program the mask that it set, and makes that the real one when the handler returns. */
static void put_back_faults(ucontext_t *context)
{
	tv_set_signals(&context->uc_sigmask, tv_signals_of(&context->uc_sigmask) | tv_lifted);
	tv_lifted = 0;
	tv_recheck();
	if (tv_place == TV_IN_GO)
		tv_hold(0);
}

static void run_handler(struct delivery delivery, int number, siginfo_t *info, ucontext_t *context)
{
	struct tv_wait wait = tv_wait;
	bool outside = tv_place != TV_IN_GO;

	if (outside)
		put_back_faults(context);
	tv_signals mask = wait.masked && tv_interrupted_a_wait(context) ? wait.mask : tv_signals_of(&context->uc_sigmask);
	tv_wait.masked = false;
	if (!outside)
		mask |= TV_SIGNAL(TV_SIGCANCEL);
	tv_mask(SIG_SETMASK, mask | delivery.blocks);
	delivery.handler(number, info, context);
	tv_wait = wait;
	/* Returning undoes whatever a verb in the handler did to the mask and the signal stack. */
	if (outside) {
		tv_lifted = 0;
		tv_recheck();
	}
}

static void enter_moved(int number, siginfo_t *info, void *context)
{
	run_handler(moving, number, info, context);
}

void tv_release_signals(void)
{
	volatile tv_signals mask = tv_mask(SIG_SETMASK, TV_ALL_SIGNALS) & ~held.blocked;
	struct delivery delivery = held.delivery;
	siginfo_t info = held.info;
	ucontext_t context = { 0 };

	held.delivery.handler = NULL;
	held.blocked = 0;
	tv_holding = false;
	tv_recheck();
	if (delivery.handler) {
		getcontext(&context);
		tv_set_signals(&context.uc_sigmask, mask);
		run_handler(delivery, info.si_signo, &info, &context);
		mask = tv_signals_of(&context.uc_sigmask);
	}
	tv_mask(SIG_SETMASK, mask);
}

/*
 * A handler may call verbs, jump away or end its thread, and none of that is possible in the middle
 * of Go. So a signal waits for the verb to return, as it would for a system call.
 */
static bool hold(struct delivery delivery, const siginfo_t *info, ucontext_t *context)
{
	tv_signals mask = tv_signals_of(&context->uc_sigmask);

	if (tv_runtime_thread || held.delivery.handler || !(TV_SIGNAL(info->si_signo) & TV_PATIENT))
		return false;
	held.delivery = delivery;
	held.info = *info;
	tv_hold(TV_PATIENT & ~mask);
	tv_set_signals(&context->uc_sigmask, mask | TV_PATIENT);
	return true;
}

/* Deals with a signal that is not for a handler of the program's. Otherwise returns false and the action. */
static bool settle(int number, siginfo_t *info, ucontext_t *context, struct sigaction *action)
{
	bool fault = is_fault(number, info), blocked = tv_lifted & TV_SIGNAL(number);
	uintptr_t pc = tv_interrupted_pc(context);

	if (fault && tv_place == TV_IN_GO && pc >= runtime.start && pc < runtime.end) {
		runtime.handler(number, info, context);
	} else if (number == SIGPROF && reblock_armed) {
		reblock(context);
	} else if (tv_runtime_thread && (info->si_code == SI_USER || info->si_code == SI_QUEUE)) {
		/* It cannot block faults, so it can be given one that was sent to the process. */
		syscall(SYS_tgkill, getpid(), getpid(), number);
	} else if (blocked) {
		put_back_faults(context);
		fault ? tv_surrender(number) : send_again(number, info);
	} else {
		*action = tv_take_action(number);
		if (tv_is_caught(action))
			return false;
		if (fault) {
			tv_surrender(number);
		} else if (action->sa_handler == SIG_DFL) {
			if (TV_SIGNAL(number) & (TV_FAULTS | TV_SIGNAL(SIGPROF)))
				tv_surrender(number);
			send_again(number, info);
		}
	}
	return true;
}

/* A sanitizer would leave its marks on the signal stack when the frame moves. */
__attribute__((no_sanitize_address)) void tv_on_signal(int number, siginfo_t *info, void *context)
{
	struct sigaction action;
	int saved = errno;
	bool settled = settle(number, info, context, &action);

	errno = saved;
	if (settled)
		return;
	if (!tv_is_signal_frame(__builtin_dwarf_cfa(), info, context)) {
		action.sa_sigaction(number, info, context);
		return;
	}
	struct delivery delivery = {
		action.sa_sigaction,
		tv_signals_of(&action.sa_mask) | (action.sa_flags & SA_NODEFER ? 0 : TV_SIGNAL(number)),
	};
	if (!(action.sa_flags & SA_ONSTACK) && tv_switched_stacks(context) && !tv_on_valgrind()) {
		if (tv_place != TV_IN_GO) {
			moving = delivery;
			tv_move_frame(enter_moved, number, info, context, __builtin_return_address(0));
		}
		if (hold(delivery, info, context))
			return;
	}
	run_handler(delivery, number, info, context);
}
