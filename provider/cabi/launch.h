/* The engine's calls that are written in C, because they come before its runtime or watch over it. */
#ifndef TV_LAUNCH_H
#define TV_LAUNCH_H

#include <stdio.h>

/* Starts the runtime and waits for it. Returns 0, or an errno after saying why not; it can then be tried again. */
int tv_launch(void);

/* Returns ENOMEM, after saying why, while the runtime is living on its reserve of memory. */
int tv_room(void);

/* Has the runtime release the calling thread, if it has adopted it. That changes the signal mask. */
void tv_detach(void);

#define TV_NO_DESCRIPTORS "too many open files; raise ulimit -n"

/* Returns code. A program that looks for the device in many ways is told each cause once. */
static inline int tv_cannot_start(int code, const char *cause)
{
	static int told;

	if (told != code)
		fprintf(stderr, "tcpverbs: cannot start the device: %s\n", cause);
	return told = code;
}

#endif
