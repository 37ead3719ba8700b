/* Between launch.c, reserve.c, runtime.c and launch_unsafe.go. */
#ifndef TV_RUNTIME_LIMITS_H
#define TV_RUNTIME_LIMITS_H

#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* How many idle threads the runtime should start with. */
extern int tv_spare_threads;

/* Is false for the thread that the runtime would start as the library is loaded. */
bool tv_may_start_thread(void);

void tv_restore_descriptor_limit(void);

/* Lets tv_launch return. */
void tv_launched(void);

/* Sets memory aside for the day when the runtime can get no more. It takes addresses, and no pages. */
enum { TV_RESERVE_MIB = 96, TV_RESERVE_DATA_MIB = 24 };
bool tv_take_reserve(void);
void tv_drop_reserve(void);

/* Comes between tries to make a thread. It is told how many have failed. */
void tv_wait_for_thread(int refusals);

#pragma GCC visibility pop

#endif
