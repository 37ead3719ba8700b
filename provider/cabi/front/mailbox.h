/* What the wrappers of libc ask of the engine. Each call keeps errno, and is safe in a signal handler. */
#ifndef TV_MAILBOX_H
#define TV_MAILBOX_H

#include "front.h"

extern __attribute__((visibility("hidden"))) struct tv_mailbox tv_mailbox;

/* Sends the acknowledgements and datagrams that the engine holds. It gives up after two seconds. */
void tv_flush(bool ending);

/* Stands for the regions that exist now, or is 0 if there are none. */
static inline uint64_t tv_regions(void)
{
	if (!__atomic_load_n(&tv_mailbox.registered.live, __ATOMIC_ACQUIRE))
		return 0;
	return __atomic_load_n(&tv_mailbox.registered.serial, __ATOMIC_ACQUIRE);
}

/* Whether some region may have pages between these addresses. */
bool tv_may_be_registered(uintptr_t start, uintptr_t end);

/* Returns once the engine has heard of the call. */
void tv_tell(struct tv_loss *loss);

#endif
