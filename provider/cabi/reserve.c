/*
 * The runtime ends the process when it is refused memory or a thread, so it is never told. It is
 * given a reserve, and until that can be made good no verb makes an object. Past the reserve it waits.
 */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "launch.h"
#include "runtime_limits.h"

#define HIDDEN __attribute__((visibility("hidden")))

/* The heap grows by 64 MiB of addresses, and within those by 4 MiB of data. */
enum { RESERVE = TV_RESERVE_MIB << 20, RESERVE_DATA = TV_RESERVE_DATA_MIB << 20 };

static void *reserve;

/* Each line is said once. stdio could need memory, or a lock that the program holds. */
#define SAY(line) \
	do { \
		static bool said; \
		if (!__atomic_exchange_n(&said, true, __ATOMIC_RELAXED)) \
			(void)!write(STDERR_FILENO, "tcpverbs: " line "\n", strlen("tcpverbs: " line "\n")); \
	} while (0)

bool tv_take_reserve(void)
{
	void *none = NULL;

	if (__atomic_load_n(&reserve, __ATOMIC_RELAXED))
		return true;
	void *memory = mmap(NULL, RESERVE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		return false;
	bool writable = !mprotect(memory, RESERVE_DATA, PROT_READ | PROT_WRITE);
	if (!writable || !__atomic_compare_exchange_n(&reserve, &none, memory, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		munmap(memory, RESERVE);
	return writable;
}

static bool spend_reserve(void)
{
	void *memory = __atomic_exchange_n(&reserve, NULL, __ATOMIC_RELAXED);

	return memory && !munmap(memory, RESERVE);
}

void tv_drop_reserve(void)
{
	spend_reserve();
}

int tv_room(void)
{
	if (tv_take_reserve())
		return 0;
	SAY("the process is at its limit of memory, so no more objects can be made; raise ulimit -v and ulimit -d");
	return ENOMEM;
}

static void rest(void)
{
	int cancel;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	nanosleep(&(struct timespec){ .tv_nsec = 10000000 }, NULL);
	pthread_setcancelstate(cancel, NULL);
}

uintptr_t __real_x_cgo_mmap(void *address, uintptr_t size, int32_t protection, int32_t flags, int32_t fd, uint32_t offset);

/* The result is an address or an errno. EAGAIN is the limit of locked memory, after mlockall. */
HIDDEN uintptr_t __wrap_x_cgo_mmap(void *address, uintptr_t size, int32_t protection, int32_t flags, int32_t fd, uint32_t offset)
{
	for (int refusals = 0;;) {
		uintptr_t result = __real_x_cgo_mmap(address, size, protection, flags, fd, offset);

		if (result != ENOMEM && result != EAGAIN)
			return result;
		if (spend_reserve())
			continue;
		if (refusals++) /* the first may be because another thread is spending the reserve */
			SAY("the device is waiting for memory; raise ulimit -v and ulimit -d");
		rest();
	}
}

/* A thread is refused for want of a stack too, or for a moment while another is ending. */
void tv_wait_for_thread(int refusals)
{
	enum { PASSING = 20 };

	if (refusals > PASSING) {
		if (spend_reserve())
			return;
		SAY("the device is waiting for a thread; raise ulimit -u or the cgroup's pids.max, or the limits of memory");
	}
	rest();
}
