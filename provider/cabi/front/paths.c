/* libc's calls that take a path. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "paths.h"

long syscall(long number, ...); /* <unistd.h> would declare what is defined here */

/* For the calls that take no descriptor. */
static const int at = AT_FDCWD;

#define WRAP_CALL(type, name, parameters, call) \
	TV_EXPORT type tv_##name parameters __asm__(#name); \
	type tv_##name parameters \
	{ \
		static void *found; \
		char room[TV_PATH_ROOM]; \
		path = tv_redirect(at, path, room); \
		type(*real) parameters = tv_real(&found, #name); \
		return call; \
	}
#define WRAP(type, name, parameters, arguments) WRAP_CALL(type, name, parameters, real arguments)
#define WRAP_BOTH(type, name, parameters, arguments) \
	WRAP(type, name, parameters, arguments) WRAP(type, name##64, parameters, arguments)

/* Before glibc 2.33 only the three that follow these are libc's. */
#define WRAP_STAT(name, parameters, arguments, flags) \
	WRAP_CALL(int, name, parameters, real ? real arguments : syscall(SYS_newfstatat, at, path, out, flags)) \
	WRAP_CALL(int, name##64, parameters, real ? real arguments : syscall(SYS_newfstatat, at, path, out, flags))

WRAP_STAT(stat, (const char *path, void *out), (path, out), 0)
WRAP_STAT(lstat, (const char *path, void *out), (path, out), AT_SYMLINK_NOFOLLOW)
WRAP_STAT(fstatat, (int at, const char *path, void *out, int flags), (at, path, out, flags), flags)
WRAP_BOTH(int, __xstat, (int version, const char *path, void *out), (version, path, out))
WRAP_BOTH(int, __lxstat, (int version, const char *path, void *out), (version, path, out))
WRAP_BOTH(int, __fxstatat, (int version, int at, const char *path, void *out, int flags), (version, at, path, out, flags))
WRAP(int, statx, (int at, const char *path, int flags, unsigned mask, void *out), (at, path, flags, mask, out))
WRAP(int, access, (const char *path, int mode), (path, mode))
WRAP(int, eaccess, (const char *path, int mode), (path, mode))
WRAP(int, euidaccess, (const char *path, int mode), (path, mode))
WRAP(int, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
WRAP(int, chdir, (const char *path), (path))
WRAP(ssize_t, readlink, (const char *path, char *out, size_t size), (path, out, size))
WRAP(ssize_t, __readlink_chk, (const char *path, char *out, size_t size, size_t has), (path, out, size, has))
WRAP(ssize_t, readlinkat, (int at, const char *path, char *out, size_t size), (at, path, out, size))
WRAP(ssize_t, __readlinkat_chk, (int at, const char *path, char *out, size_t size, size_t has), (at, path, out, size, has))
WRAP_BOTH(int, statfs, (const char *path, void *out), (path, out))
WRAP_BOTH(int, statvfs, (const char *path, void *out), (path, out))
WRAP(long, pathconf, (const char *path, int name), (path, name))
WRAP(int, inotify_add_watch, (int fd, const char *path, uint32_t mask), (fd, path, mask))
WRAP(int, name_to_handle_at, (int at, const char *path, void *out, int *mount, int flags), (at, path, out, mount, flags))
WRAP(ssize_t, listxattr, (const char *path, char *out, size_t size), (path, out, size))
WRAP(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
WRAP(ssize_t, lgetxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
WRAP(ssize_t, llistxattr, (const char *path, char *out, size_t size), (path, out, size))
WRAP(DIR *, opendir, (const char *path), (path))
WRAP_BOTH(int, scandir, (const char *path, void *out, void *keep, void *order), (path, out, keep, order))
WRAP_BOTH(int, scandirat, (int at, const char *path, void *out, void *keep, void *order), (at, path, out, keep, order))
WRAP_BOTH(FILE *, freopen, (const char *path, const char *mode, FILE *stream), (path, mode, stream))
WRAP_BOTH(FILE *, fopen, (const char *path, const char *mode), (path, mode))

#define WRAP_OPEN(name, mode_value, parameters, arguments) \
	TV_EXPORT int tv_##name parameters __asm__(#name); \
	int tv_##name parameters \
	{ \
		static void *found; \
		char room[TV_PATH_ROOM]; \
		mode_t mode __attribute__((unused)) = mode_value; \
		if (path && !strcmp(path, TV_CM_PATH) && (flags & O_ACCMODE) == O_RDWR) \
			return tv_open_cm(flags); \
		path = tv_redirect(at, path, room); \
		return ((int(*) parameters)tv_real(&found, #name))arguments; \
	}
#define GIVEN_MODE \
	({ \
		va_list rest; \
		va_start(rest, flags); \
		mode_t given = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
		va_end(rest); \
		given; \
	})

WRAP_OPEN(open, GIVEN_MODE, (const char *path, int flags, ...), (path, flags, mode))
WRAP_OPEN(open64, GIVEN_MODE, (const char *path, int flags, ...), (path, flags, mode))
WRAP_OPEN(openat, GIVEN_MODE, (int at, const char *path, int flags, ...), (at, path, flags, mode))
WRAP_OPEN(openat64, GIVEN_MODE, (int at, const char *path, int flags, ...), (at, path, flags, mode))
WRAP_OPEN(__open_2, 0, (const char *path, int flags), (path, flags))
WRAP_OPEN(__open64_2, 0, (const char *path, int flags), (path, flags))
WRAP_OPEN(__openat_2, 0, (int at, const char *path, int flags), (at, path, flags))
WRAP_OPEN(__openat64_2, 0, (int at, const char *path, int flags), (at, path, flags))
