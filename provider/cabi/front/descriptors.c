/*
 * Stands between the engine's descriptors and a program that believes every number to be its own.
 *
 * To the calls that close, a hidden descriptor is a number that is not open. One that was lent is
 * the program's to close, and is struck from the table first, so that the engine leaves it alone.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "descriptors.h"
#include "signals.h"

#define FRONT_INSIDE (UINT64_C(1) << 31)

struct tv_table *tv_table;
static pid_t table_owner;

/* These are looked up early, because dlsym is not safe in a signal handler or after vfork. */
#define REAL(name) \
	static __typeof__(name) *real_##name(void) \
	{ \
		return TV_REAL(name); \
	}
REAL(close) REAL(dup2) REAL(dup3) REAL(syscall)
static void *found_closefrom; /* from glibc 2.34 */

__attribute__((constructor)) static void find_real(void)
{
	real_close(), real_dup2(), real_dup3(), real_syscall();
	tv_real(&found_closefrom, "closefrom");
}

bool tv_table_is_ours(void)
{
	return __atomic_load_n(&tv_table, __ATOMIC_ACQUIRE) && getpid() == table_owner;
}

static unsigned table_end(void)
{
	return __atomic_load_n(&tv_table->end, __ATOMIC_SEQ_CST);
}

static void set_entry(struct tv_table *table, int fd, uint32_t entry)
{
	__atomic_store_n(&table->entries[fd], entry, __ATOMIC_SEQ_CST);
}

void tv_use_table(void *address)
{
	struct tv_table *table = address;

	for (unsigned fd = 0; tv_table && fd < table_end(); fd++)
		if (tv_entry(fd) && !table->entries[fd]) {
			set_entry(table, fd, tv_entry(fd));
			for (uint32_t end = 0; end <= fd && !__atomic_compare_exchange_n(&table->end, &end, fd + 1, false,
											  __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);)
				;
		}
	table_owner = getpid();
	__atomic_store_n(&tv_table, table, __ATOMIC_RELEASE);
}

void tv_mark_channel(int fd)
{
	__atomic_fetch_or(&tv_table->entries[fd], TV_CHANNEL, __ATOMIC_SEQ_CST);
}

/* A stay inside the gate. No handler runs meanwhile, since one might never return. */
struct visit {
	tv_signals mask;
	bool entered;
};

/* Other libraries' fork handlers run during ours' visit. */
static TV_THREAD bool inside;

static struct visit enter(void)
{
	struct visit visit = { tv_mask(SIG_SETMASK, TV_ALL_SIGNALS), false };

	/* A handler that has interrupted a verb would be waiting for itself. */
	while (!inside && tv_place != TV_IN_GO) {
		uint64_t empty = __atomic_load_n(&tv_table->gate, __ATOMIC_SEQ_CST) & ~(uint64_t)UINT32_MAX;

		if (__atomic_compare_exchange_n(&tv_table->gate, &empty, empty | FRONT_INSIDE, false, __ATOMIC_SEQ_CST,
						__ATOMIC_SEQ_CST))
			inside = visit.entered = true;
		else
			real_syscall()(SYS_nanosleep, &(struct timespec){ .tv_nsec = 20000 }, NULL);
	}
	return visit;
}

static void leave(struct visit visit)
{
	int saved = errno;

	if (visit.entered) {
		inside = false;
		__atomic_fetch_and(&tv_table->gate, ~FRONT_INSIDE, __ATOMIC_SEQ_CST);
	}
	tv_mask(SIG_SETMASK, visit.mask);
	errno = saved;
}

/* Makes a lent descriptor the program's, which is about to close it. */
static void give_up(int fd)
{
	uint32_t entry = tv_entry(fd);
	bool has_ids = (entry & (TV_LENT | TV_CHANNEL)) == (TV_LENT | TV_CHANNEL);
	int saved = errno;

	if (!entry || entry & TV_HIDDEN)
		return;
	if (has_ids)
		tv_await_reader(fd);
	struct visit visit = enter();
	if (tv_entry(fd) == entry)
		set_entry(tv_table, fd, 0);
	leave(visit);
	if (has_ids)
		TV_CALL_AT(tv_generation, cm_close, fd);
	errno = saved;
}

static bool is_open(int fd)
{
	return real_syscall()(SYS_fcntl, fd, F_GETFD) >= 0 || errno != EBADF;
}

/*
 * Readies fd for closing, or returns false if to the program it is not open. A number that is the
 * program's stays so, and the close itself, which can take long, needs no gate.
 */
static bool may_close(int fd)
{
	struct tv_table *table = __atomic_load_n(&tv_table, __ATOMIC_ACQUIRE);

	if (!table)
		return true;
	uint64_t gate = __atomic_load_n(&table->gate, __ATOMIC_SEQ_CST);
	if (!is_open(fd))
		return false;
	if (!(uint32_t)gate && !tv_entry(fd) && gate == __atomic_load_n(&table->gate, __ATOMIC_SEQ_CST))
		return true;
	if (!tv_table_is_ours())
		return true;
	struct visit visit = enter();
	bool allowed = is_open(fd) && !(tv_entry(fd) & TV_HIDDEN);
	leave(visit);
	if (allowed)
		give_up(fd);
	else
		errno = EBADF;
	return allowed;
}

TV_EXPORT int close(int fd)
{
	return may_close(fd) ? real_close()(fd) : -1;
}

void tv_close_if_inherited(int fd)
{
	if (tv_entry(fd) & TV_INHERITED)
		close(fd);
}

/* The errors are those that Linux gives for a number beyond the limit, and for one that is being opened. */
TV_EXPORT int dup3(int from, int to, int flags)
{
	struct rlimit limit;
	int rc = -1;

	if (from == to || flags & ~O_CLOEXEC || !tv_table_is_ours())
		return real_dup3()(from, to, flags);
	if (is_open(from))
		give_up(to);
	struct visit visit = enter();
	if (tv_entry(to) & TV_HIDDEN)
		errno = !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)to >= limit.rlim_cur ? EBADF : EBUSY;
	else if ((rc = real_dup3()(from, to, flags)) >= 0 && tv_entry(to))
		set_entry(tv_table, to, 0);
	leave(visit);
	return rc;
}

TV_EXPORT int dup2(int from, int to)
{
	return from == to || !tv_table_is_ours() ? real_dup2()(from, to) : dup3(from, to, 0);
}

/* Calls shut on each stretch of the range that has no hidden descriptor, until one fails. */
static int close_around(unsigned first, unsigned last, int flags, int (*shut)(unsigned, unsigned, int))
{
	int rc = 0;

	if (first > last || flags & ~CLOSE_RANGE_UNSHARE || !tv_table_is_ours())
		return shut(first, last, flags);
	for (unsigned fd = first; fd <= last && fd < table_end(); fd++)
		give_up(fd);
	struct visit visit = enter();
	for (unsigned fd = first; !rc && fd <= last && fd < table_end(); fd++)
		if (tv_entry(fd) & TV_HIDDEN) {
			rc = first < fd ? shut(first, fd - 1, flags) : 0;
			first = fd + 1;
		} else if (tv_entry(fd)) {
			set_entry(tv_table, fd, 0);
		}
	if (!rc && first <= last)
		rc = shut(first, last, flags);
	leave(visit);
	return rc;
}

static int shut_range(unsigned first, unsigned last, int flags)
{
	return real_syscall()(SYS_close_range, first, last, flags);
}

/* closefrom works also where the kernel has no close_range. */
static int shut_somehow(unsigned first, unsigned last, int flags)
{
	void (*real)(int) = found_closefrom;
	struct rlimit limit;

	if (last == UINT_MAX && real)
		real(first);
	else if (shut_range(first, last, flags) && !getrlimit(RLIMIT_NOFILE, &limit))
		for (; first <= last && first < limit.rlim_max && first < TV_MAX_FD; first++)
			real_syscall()(SYS_close, first);
	return 0;
}

TV_EXPORT int close_range(unsigned first, unsigned last, int flags)
{
	return close_around(first, last, flags, shut_range);
}

TV_EXPORT void closefrom(int first)
{
	close_around(first < 0 ? 0 : first, UINT_MAX, 0, shut_somehow);
}

/*
 * Programs that are older than libc's close_range make the system call themselves, and tcmalloc maps so.
 * Like libc's, this reads six arguments.
 */
__attribute__((no_sanitize_address)) TV_EXPORT long syscall(long number, ...)
{
	va_list rest;

	va_start(rest, number);
	long a = va_arg(rest, long), b = va_arg(rest, long), c = va_arg(rest, long);
	long d = va_arg(rest, long), e = va_arg(rest, long), f = va_arg(rest, long);
	va_end(rest);
	switch (number) {
	case SYS_close:
		if (!may_close(a))
			return -1;
		break;
	case SYS_close_range:
		return close_range(a, b, c);
#ifdef SYS_dup2
	case SYS_dup2:
		return dup2(a, b);
#endif
	case SYS_dup3:
		return dup3(a, b, c);
	case SYS_mmap: case SYS_munmap: case SYS_mremap: case SYS_madvise: case SYS_shmat: case SYS_shmdt: case SYS_brk:
		return TV_MAPPING(real_syscall()(number, a, b, c, d, e, f), number, a, b, c, d, e);
	}
	return real_syscall()(number, a, b, c, d, e, f);
}

/* A fork is made inside the gate, so that the child's table is true and its descriptor limit the program's. */
static struct visit forking;
static bool is_forking;

void tv_descriptors_before_fork(void)
{
	if ((is_forking = tv_table_is_ours()))
		forking = enter();
}

void tv_descriptors_in_parent(void)
{
	if (is_forking)
		leave(forking);
}

/*
 * A child that kept its parent's sockets would hide the parent's death from its peers. What was
 * lent stays open, since the program knows those numbers and may close them.
 */
void tv_descriptors_in_child(void)
{
	if (!is_forking)
		return;
	for (unsigned fd = 0; fd < table_end(); fd++) {
		uint32_t entry = tv_entry(fd);

		if (entry & TV_HIDDEN)
			real_syscall()(SYS_close, fd);
		if (entry)
			set_entry(tv_table, fd, entry & TV_HIDDEN ? 0 : (entry & TV_CHANNEL) | TV_INHERITED);
	}
	tv_table->gate = 0;
	table_owner = getpid();
	leave(forking);
}
