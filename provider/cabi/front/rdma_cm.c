/*
 * The descriptor that librdmacm takes for /dev/infiniband/rdma_cm. It is an eventfd that counts
 * the channel's events. Commands written to it go to the engine, and fstat calls it a device.
 */
#include <fcntl.h>
#include <limits.h>
#include <rdma/rdma_user_cm.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "descriptors.h"

/* The thread that took a channel's last event, until it asks for the next. */
static pid_t readers[TV_MAX_FD];

static bool is_channel(int fd)
{
	return tv_entry(fd) & TV_CHANNEL && tv_table_is_ours();
}

int tv_open_cm(int flags)
{
	int fd = -1;

	if (TV_CALL_LOADING(cm_open, &fd))
		return -1;
	if (fd >= TV_MAX_FD) {
		TV_CALL_AT(tv_generation, cm_close, fd);
		errno = EMFILE;
		return -1;
	}
	__atomic_store_n(&readers[fd], 0, __ATOMIC_RELAXED);
	tv_mark_channel(fd);
	if (flags & O_NONBLOCK)
		fcntl(fd, F_SETFL, O_NONBLOCK);
	return fd;
}

/* The wait for an event is a read, here in C, so that signals and cancellation reach it. */
static int take_event(int fd, const void *bytes, size_t size)
{
	uint64_t token;
	int rc;

	do {
		if (!is_channel(fd))
			return EBADF;
		if (read(fd, &token, sizeof token) < 0)
			return errno;
		rc = TV_CALL_AT(tv_generation, cm_write, fd, (void *)bytes, size);
	} while (rc == EAGAIN); /* the event was withdrawn */
	return rc;
}

static int get_event(int fd, const void *bytes, size_t size)
{
	bool blocks = !(fcntl(fd, F_GETFL) & O_NONBLOCK);

	__atomic_store_n(&readers[fd], 0, __ATOMIC_RELAXED);
	int rc = take_event(fd, bytes, size);
	if (!rc && blocks)
		__atomic_store_n(&readers[fd], syscall(SYS_gettid), __ATOMIC_RELAXED);
	if (rc == EBADF && blocks)
		pause(); /* In Linux a wait outlives its descriptor, until a signal comes. */
	return tv_result(rc);
}

static ssize_t command(int fd, const void *bytes, size_t size)
{
	struct rdma_ucm_cmd_hdr header = { 0 };

	if (tv_entry(fd) & TV_INHERITED)
		return tv_result(EIO), -1;
	if (size >= sizeof header)
		memcpy(&header, bytes, sizeof header);
	if (header.cmd == RDMA_USER_CM_CMD_GET_EVENT)
		return get_event(fd, bytes, size) ? -1 : (ssize_t)size;
	return TV_CALL_AT(tv_generation, cm_write, fd, (void *)bytes, size) ? -1 : (ssize_t)size;
}

/* This is looked up early, because signal handlers call it and dlsym is not safe there. */
static __typeof__(write) *real_write(void)
{
	return TV_REAL(write);
}

__attribute__((constructor)) static void find_real(void)
{
	real_write();
}

TV_EXPORT ssize_t write(int fd, const void *bytes, size_t size)
{
	return is_channel(fd) ? command(fd, bytes, size) : real_write()(fd, bytes, size);
}

static bool is_runnable(pid_t thread)
{
	char text[64] = { 0 };

	snprintf(text, sizeof text, "/proc/self/task/%d/stat", thread);
	int fd = open(text, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	char *name_end = read(fd, text, sizeof text - 3) > 0 ? strrchr(text, ')') : NULL;
	close(fd);
	return name_end && name_end[2] == 'R';
}

/*
 * A card takes milliseconds to tear a connection down, and programs such as rping rely on it: their
 * event thread is waiting again by the time that another frees the channel. Give it that time.
 */
void tv_await_reader(int fd)
{
	enum { LONGEST_MS = 200 };

	for (int ms = 0; ms < LONGEST_MS; ms++) {
		pid_t reader = __atomic_load_n(&readers[fd], __ATOMIC_RELAXED);

		if (!reader || reader == syscall(SYS_gettid) || !is_runnable(reader))
			return;
		usleep(1000);
	}
}

/* Where the kernel has an rdma_cm of its own, librdmacm insists on that one's device number. */
static dev_t device_number(void)
{
	unsigned parts[2] = { 0 }, *part = parts;
	int saved = errno;
	FILE *file = TV_REAL(fopen)("/sys/class/misc/rdma_cm/dev", "re");

	if (file) {
		/* Built on glibc 2.38, fscanf and strtoul would need that. */
		for (int c; (c = getc(file)) >= '0' && c <= ':';)
			if (c == ':')
				part = &parts[1];
			else
				*part = 10 * *part + (c - '0');
		fclose(file);
	}
	errno = saved;
	return makedev(parts[0], parts[1]);
}

#define WRAP_FSTAT(name, parameters, arguments) \
	TV_EXPORT int tv_##name parameters __asm__(#name); \
	int tv_##name parameters \
	{ \
		static void *found; \
		int(*real) parameters = tv_real(&found, #name); \
		int rc = real ? real arguments : syscall(SYS_fstat, fd, status); \
		if (!rc && is_channel(fd)) { \
			status->st_mode = S_IFCHR | 0666; \
			status->st_rdev = device_number(); \
		} \
		return rc; \
	}

WRAP_FSTAT(fstat, (int fd, struct stat *status), (fd, status))
WRAP_FSTAT(fstat64, (int fd, struct stat64 *status), (fd, status))
WRAP_FSTAT(__fxstat, (int version, int fd, struct stat *status), (version, fd, status))
WRAP_FSTAT(__fxstat64, (int version, int fd, struct stat64 *status), (version, fd, status))
