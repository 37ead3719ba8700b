/* Which descriptors are the engine's. See descriptors.c. */
#ifndef TV_DESCRIPTORS_H
#define TV_DESCRIPTORS_H

#include "front.h"

enum { TV_MAX_FD = 1 << 20 };

/* The bits of an entry, which is 0 for a number that is not ours. */
enum {
	TV_HIDDEN = 1,	  /* the program does not know of it */
	TV_LENT = 2,	  /* the program was given it, and may close it */
	TV_CHANNEL = 4,	  /* it stands for /dev/infiniband/rdma_cm */
	TV_INHERITED = 8, /* it was lent to an ancestor of this process */
};

/* The table of package fds, which explains the gate. */
extern struct tv_table {
	uint64_t gate;
	uint32_t end;
	uint32_t entries[TV_MAX_FD];
} *tv_table;

/* Every write of the process asks this. */
static inline uint32_t tv_entry(int fd)
{
	struct tv_table *table = __atomic_load_n(&tv_table, __ATOMIC_ACQUIRE);

	return table && (unsigned)fd < TV_MAX_FD ? __atomic_load_n(&table->entries[fd], __ATOMIC_SEQ_CST) : 0;
}

/* False in the child of vfork or clone, which has numbers of its own and runs no fork handler. */
bool tv_table_is_ours(void);

void tv_use_table(void *table);
void tv_mark_channel(int fd);
void tv_close_if_inherited(int fd);

void tv_descriptors_before_fork(void);
void tv_descriptors_in_parent(void);
void tv_descriptors_in_child(void);

/* rdma_cm.c: comes before the closing of a channel. */
void tv_await_reader(int fd);

#endif
