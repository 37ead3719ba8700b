/* Decides which paths are the devices'. Any other costs three searches of its text. */
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "paths.h"

/* The folder that last stood for /. Earlier ones are never freed, since other threads may be reading them. */
static const char *root;

/* Drops empty and "." parts. A ".." stays, since what it follows may be a link. */
static void tidy(char *path)
{
	char *to = path;

	for (const char *from = path; *from;)
		if (from[0] == '/' && (from[1] == '/' || (from[1] == '.' && from[2] == '/')))
			from += from[1] == '/' ? 1 : 2;
		else
			*to++ = *from++;
	*to = '\0';
}

/* Gives the path from / that the program means, if it fits. */
static bool spell_out(int at, const char *path, char whole[static TV_PATH_ROOM])
{
	char base[TV_PATH_ROOM] = "";

	if (*path != '/' && at == AT_FDCWD) {
		if (syscall(SYS_getcwd, base, sizeof base) < 0)
			return false;
	} else if (*path != '/') {
		snprintf(whole, TV_PATH_ROOM, "/proc/self/fd/%d", at);
		if (syscall(SYS_readlinkat, AT_FDCWD, whole, base, sizeof base - 1) < 0)
			return false;
	}
	if (snprintf(whole, TV_PATH_ROOM, "%s/%s", base, path) >= TV_PATH_ROOM)
		return false;
	tidy(whole);
	return true;
}

/* libfabric looks there for the kernel's support of GPUs. Other readers need the real file. */
#define SYMBOLS "/proc/kallsyms"

static bool is_libfabrics_probe(const char *path)
{
	return !strcmp(path, SYMBOLS) && dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
}

static bool is_ours(const char *path)
{
	static const char *const folders[] = {
		"/sys/class/infiniband", "/sys/class/infiniband_verbs", "/dev/infiniband",
		"/sys/devices/platform/tcpverbs[0-9]*", "/sys/class/net/*/device/infiniband",
		"/sys/kernel/mm/memory_peers/nv_mem", "/sys/module/nvidia_peermem", SYMBOLS,
	};

	for (size_t i = 0; i < sizeof folders / sizeof *folders; i++)
		if (!fnmatch(folders[i], path, FNM_PATHNAME | FNM_LEADING_DIR))
			return true;
	return false;
}

static const char *redirect(int at, const char *path, char room[static TV_PATH_ROOM])
{
	char whole[TV_PATH_ROOM], folder[TV_PATH_ROOM / 2];

	if (!spell_out(at, path, whole) || !is_ours(whole))
		return path;
	/* These need no tree, so that programs also start where nothing can be written. */
	if (!strcmp(whole, TV_CM_PATH) || !strcmp(whole, "/dev/infiniband/uverbs0"))
		return "/dev/null";
	if (TV_CALL_LOADING(describe_devices, whole, folder, sizeof folder))
		return path;
	const char *known = __atomic_load_n(&root, __ATOMIC_ACQUIRE);
	if (!known || strcmp(known, folder))
		__atomic_store_n(&root, strdup(folder), __ATOMIC_RELEASE);
	return snprintf(room, TV_PATH_ROOM, "%s%s", folder, whole) < TV_PATH_ROOM ? room : path;
}

const char *tv_redirect(int at, const char *path, char room[static TV_PATH_ROOM])
{
	if (!path || (!strstr(path, "infiniband") && !strstr(path, "platform/tcpverbs") && !strstr(path, "peer") && !is_libfabrics_probe(path)))
		return path;
	int saved = errno;
	path = redirect(at, path, room);
	errno = saved;
	return path;
}

const char *tv_shown_path(const char *path)
{
	const char *known = __atomic_load_n(&root, __ATOMIC_ACQUIRE);
	size_t length = known ? strlen(known) : 0;

	return known && !strncmp(path, known, length) && path[length] == '/' ? path + length : path;
}
