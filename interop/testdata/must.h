#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: not so: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
			exit(1); \
		} \
	} while (0)

/* Programs for an older glibc reach these through weak names, if at all. There the front's have none behind them. */
#if !__GLIBC_PREREQ(2, 34)
#include <sys/syscall.h>
#define gettid() ((int)syscall(SYS_gettid))
#define SYS_clone3 435
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
__attribute__((weak)) void closefrom(int first);
__attribute__((weak)) int close_range(unsigned first, unsigned last, int flags);
__attribute__((weak)) int execveat(int at, const char *path, char *const argv[], char *const envp[], int flags);
#endif
