/*
 * How the program's signals and the Go runtime share a process.
 *
 * A goroutine's stack is too small for even the kernel's signal frame, and the engine must survive
 * its own faults on memory that the program has unmapped. So once the engine is loaded, the kernel
 * has one handler, tv_on_signal, for faults and for every signal that the program catches. It runs
 * on a signal stack with every signal blocked, and then does what the kernel would have done.
 */
#ifndef TV_SIGNALS_H
#define TV_SIGNALS_H

#include <stdint.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "../host.h"
#include "front.h"

/* glibc keeps these for pthread_cancel and setuid, and hides them from its own functions. */
enum { TV_SIGCANCEL = 32, TV_SIGSETXID = 33 };

/* A set of signals as the kernel has it, which is also the start of a sigset_t. */
typedef uint64_t tv_signals;

#define TV_SIGNAL(number) ((tv_signals)1 << ((number) - 1))
#define TV_ALL_SIGNALS (~(tv_signals)0)

/* What a copy to or from registered memory can raise. */
#define TV_FAULTS (TV_SIGNAL(SIGSEGV) | TV_SIGNAL(SIGBUS))

/* The signals that can wait until a verb returns. */
#define TV_PATIENT \
	(~(TV_FAULTS | TV_SIGNAL(SIGFPE) | TV_SIGNAL(SIGILL) | TV_SIGNAL(SIGTRAP) | TV_SIGNAL(SIGSYS) | \
	   TV_SIGNAL(SIGABRT) | TV_SIGNAL(TV_SIGSETXID)))

static inline tv_signals tv_signals_of(const sigset_t *set)
{
	return set->__val[0];
}

static inline void tv_set_signals(sigset_t *set, tv_signals signals)
{
	set->__val[0] = signals;
}

static inline bool tv_is_caught(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

/* Changes this thread's real mask, and returns the old one. */
static inline tv_signals tv_mask(int how, tv_signals signals)
{
	tv_signals old = 0;

	syscall(SYS_rt_sigprocmask, how, &signals, &old, sizeof signals);
	return old;
}

/* Has the thread's next verb look at its mask and its signal stack again. */
static inline void tv_recheck(void)
{
	if (tv_place == TV_IN_C)
		tv_place = TV_UNCHECKED;
}

/* signals.c: the program's actions. */

/* Returns the action for a signal that is being delivered, and resets it if it is for one use. */
struct sigaction tv_take_action(int number);

/* Takes tv_on_signal away from a signal whose default action is to end the process. */
void tv_surrender(int number);

/* Counts the threads that need tv_on_signal to have SIGPROF, whatever the program's action. */
void tv_borrow_sigprof(int change);

/* Puts tv_on_signal in front of glibc's handler for cancellation. Returns false if there is none yet. */
bool tv_guard_cancellation(void);

/* Keeps other signals from interrupting glibc's handler for setuid, which comes with the second thread. */
void tv_guard_setxid(void);

/* deliver.c */

tv_handler tv_on_signal;
void tv_catch_faults(tv_handler *handler, const void *start, const void *end);

/* Notes that the given signals were blocked only until the present verb returns. */
void tv_hold(tv_signals signals);

/* Unblocks them, after running the handler of a signal that arrived in the verb. */
void tv_release_signals(void);

/*
 * The runtime unblocks SIGCHLD, SIGPROF and SIGRTMIN on each thread that it starts or adopts. Called
 * before that with all signals blocked, this keeps the thread from taking the program's.
 */
void tv_arm_reblock(void);

/* Withdraws that if the runtime unblocked nothing, because it had the thread already. */
void tv_disarm_reblock(void);

/* masks.c */

/* The faults that the program has blocked in this thread, and that we have unblocked. */
extern TV_THREAD volatile tv_signals tv_lifted;

/* Makes the real mask the program's, before libc reads it. The runtime's own calls leave it alone. */
void tv_block_faults_again(void);

/* The mask of the sigsuspend, or the like, that this thread is in. */
extern TV_THREAD volatile struct tv_wait {
	bool masked;
	tv_signals mask;
} tv_wait;

/* threads.c: is told that this thread's destructors are running. */
void tv_end_thread(void);

/* frame.c: what depends on the processor. */

uintptr_t tv_interrupted_pc(const ucontext_t *context);
bool tv_interrupted_a_wait(const ucontext_t *context);

/* Whether the kernel called the handler whose caller's stack pointer is sp. Programs chain handlers too. */
bool tv_is_signal_frame(const void *sp, const siginfo_t *info, const ucontext_t *context);

/* Whether the delivery of this signal switched to the signal stack. */
bool tv_switched_stacks(const ucontext_t *context);

/* Moves the frame to the interrupted stack, and enters handler there as the kernel would have. */
_Noreturn void tv_move_frame(tv_handler *handler, int number, siginfo_t *info, ucontext_t *context, void *restorer);

#endif
