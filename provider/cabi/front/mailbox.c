/*
 * Any thread may exit or unmap, in a signal handler, a destructor or an allocator, where Go
 * cannot be entered. So it leaves a request, wakes a goroutine through a futex, and waits.
 */
#include <linux/futex.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "mailbox.h"

struct tv_mailbox tv_mailbox;
static pid_t owner;

struct tv_mailbox *tv_open_mailbox(void)
{
	if (owner)
		memset(&tv_mailbox, 0, sizeof tv_mailbox);
	owner = getpid();
	return &tv_mailbox;
}

bool tv_is_owner(void)
{
	return tv_loaded() && getpid() == owner;
}

static void ring(void)
{
	__atomic_add_fetch(&tv_mailbox.bell, 1, __ATOMIC_SEQ_CST);
	syscall(SYS_futex, &tv_mailbox.bell, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Waits until a count reaches a value, or until the deadline if there is one. */
static void await(uint32_t *count, uint32_t value, const struct timespec *deadline)
{
	for (uint32_t seen; (int32_t)((seen = __atomic_load_n(count, __ATOMIC_ACQUIRE)) - value) < 0;)
		if (syscall(SYS_futex, count, FUTEX_WAIT_BITSET_PRIVATE, seen, deadline, NULL, FUTEX_BITSET_MATCH_ANY) &&
		    errno == ETIMEDOUT)
			return;
}

void tv_flush(bool ending)
{
	struct timespec deadline;
	int saved = errno;

	if (!tv_is_owner())
		return;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	deadline.tv_sec += 2;
	if (ending)
		__atomic_store_n(&tv_mailbox.ending, 1, __ATOMIC_SEQ_CST);
	uint32_t ours = __atomic_add_fetch(&tv_mailbox.flushes, 1, __ATOMIC_SEQ_CST);
	ring();
	await(&tv_mailbox.flushed, ours, &deadline);
	errno = saved;
}

bool tv_may_be_registered(uintptr_t start, uintptr_t end)
{
	uintptr_t first = start >> TV_GRANULE_BITS, more = ((end - 1) >> TV_GRANULE_BITS) - first;

	for (uintptr_t i = 0; start < end && i <= more; i++)
		if (i == TV_GRANULES / 16 || /* looking on would take longer than asking */
		    __atomic_load_n(&tv_mailbox.registered.counts[(first + i) % TV_GRANULES], __ATOMIC_RELAXED))
			return true;
	return false;
}

void tv_tell(struct tv_loss *loss)
{
	sigset_t all, mask;
	int saved = errno;

	/* What the engine's own runtime unmaps is in no region, and it cannot wait for itself. */
	if (tv_place == TV_IN_GO || !tv_is_owner())
		return;
	/* The request is on our stack, so no handler may jump out of the wait. */
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &mask);
	loss->done = 0;
	loss->next = __atomic_load_n(&tv_mailbox.losses, __ATOMIC_RELAXED);
	while (!__atomic_compare_exchange_n(&tv_mailbox.losses, &loss->next, loss, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
		;
	ring();
	await(&loss->done, 1, NULL);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	errno = saved;
}
