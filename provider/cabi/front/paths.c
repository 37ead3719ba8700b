/*
 * Shows the device under /sys/class/infiniband and /dev/infiniband, by turning those paths into
 * others in libc's calls. Any other path costs one comparison.
 */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "front.h"

#define CM_PATH "/dev/infiniband/rdma_cm"

enum { ROOM = 512 };

static bool is_under(const char *path, const char *folder)
{
	size_t length = strlen(folder);

	return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

/* Returns the folder that the engine has made for the device's files, or NULL. */
static const char *tree(void)
{
	static char *known;
	char folder[ROOM / 2], *none = NULL;
	int saved = errno;

	if (!__atomic_load_n(&known, __ATOMIC_ACQUIRE) && !TV_CALL_LOADING(describe_device, folder, sizeof folder)) {
		char *copy = strdup(folder);

		if (!__atomic_compare_exchange_n(&known, &none, copy, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
			free(copy);
	}
	errno = saved;
	return __atomic_load_n(&known, __ATOMIC_ACQUIRE);
}

/* Returns the path to use in place of path, which may be in room. */
static const char *redirect(const char *path, char room[static ROOM])
{
	if (!path || path[0] != '/' || !strstr(path, "/infiniband"))
		return path;
	/* These need no tree, so that programs also start where nothing can be written. */
	if (!strcmp(path, CM_PATH) || !strcmp(path, "/dev/infiniband/uverbs0"))
		return "/dev/null";
	if (!is_under(path, "/sys/class/infiniband") && !is_under(path, "/sys/class/infiniband_verbs") &&
	    !is_under(path, "/dev/infiniband"))
		return path;
	const char *root = tree();
	return root && snprintf(room, ROOM, "%s%s", root, path) < ROOM ? room : path;
}

#define WRAP(type, name, parameters, arguments) \
	TV_EXPORT type tv_##name parameters __asm__(#name); \
	type tv_##name parameters \
	{ \
		static void *found; \
		char room[ROOM]; \
		path = redirect(path, room); \
		return ((type(*) parameters)tv_real(&found, #name))arguments; \
	}
#define WRAP_BOTH(type, name, parameters, arguments) \
	WRAP(type, name, parameters, arguments) WRAP(type, name##64, parameters, arguments)

WRAP_BOTH(int, stat, (const char *path, void *out), (path, out))
WRAP_BOTH(int, lstat, (const char *path, void *out), (path, out))
WRAP_BOTH(int, fstatat, (int at, const char *path, void *out, int flags), (at, path, out, flags))
WRAP_BOTH(int, __xstat, (int version, const char *path, void *out), (version, path, out))
WRAP_BOTH(int, __lxstat, (int version, const char *path, void *out), (version, path, out))
WRAP_BOTH(int, __fxstatat, (int version, int at, const char *path, void *out, int flags), (version, at, path, out, flags))
WRAP(int, statx, (int at, const char *path, int flags, unsigned mask, void *out), (at, path, flags, mask, out))
WRAP(int, access, (const char *path, int mode), (path, mode))
WRAP(int, eaccess, (const char *path, int mode), (path, mode))
WRAP(int, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
WRAP(int, chdir, (const char *path), (path))
WRAP(ssize_t, readlink, (const char *path, char *out, size_t size), (path, out, size))
WRAP(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
WRAP(ssize_t, lgetxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
WRAP(ssize_t, llistxattr, (const char *path, char *out, size_t size), (path, out, size))
WRAP(DIR *, opendir, (const char *path), (path))
WRAP_BOTH(int, scandir, (const char *path, void *out, void *keep, void *order), (path, out, keep, order))
WRAP_BOTH(FILE *, fopen, (const char *path, const char *mode), (path, mode))

#define WRAP_OPEN(name, mode_value, parameters, arguments) \
	TV_EXPORT int tv_##name parameters __asm__(#name); \
	int tv_##name parameters \
	{ \
		static void *found; \
		char room[ROOM]; \
		mode_t mode __attribute__((unused)) = mode_value; \
		if (path && !strcmp(path, CM_PATH) && (flags & O_ACCMODE) == O_RDWR) \
			return tv_open_cm(flags); \
		path = redirect(path, room); \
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
