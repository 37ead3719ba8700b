/* Loads the Go engine on first real use, and again in the child of a fork. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "../launch.h"
#include "context.h"
#include "descriptors.h"

#define ENGINE "libtcpverbs-engine.so"

struct tv_engine tv_engine;
unsigned tv_generation;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static bool loaded;
static void *library; /* open from the first try to load it, though its runtime may not have started */
static bool launched;
static __typeof__(tv_launch) *launch;
static __typeof__(tv_room) *room;
static __typeof__(tv_detach) *detach;
static char engine_path[PATH_MAX];

bool tv_loaded(void)
{
	return __atomic_load_n(&loaded, __ATOMIC_ACQUIRE);
}

static int complain(const char *reason)
{
	fprintf(stderr, "tcpverbs: cannot load " ENGINE ", which belongs beside libibverbs.so.1: %s\n", reason);
	return ELIBACC;
}

/* The loader's words for a lack of descriptors or memory do not name the limit, and it sets no errno. */
static int explain(const char *reason)
{
	enum { MORE_THAN_THE_ENGINE = 128 << 20 };
	int fd = open(engine_path, O_RDONLY | O_CLOEXEC), second = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
	int code = second < 0 && (errno == EMFILE || errno == ENFILE) ? errno : 0;
	void *memory = mmap(NULL, MORE_THAN_THE_ENGINE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	close(fd);
	close(second);
	if (memory != MAP_FAILED)
		munmap(memory, MORE_THAN_THE_ENGINE);
	if (code)
		return tv_cannot_start(code, TV_NO_DESCRIPTORS);
	return memory == MAP_FAILED ? tv_cannot_start(ENOMEM, "there is too little memory to load the engine; raise ulimit -v and ulimit -d") :
				      complain(reason);
}

/* The engine is beside this library, wherever links to this library may be. */
static bool find_engine(void)
{
	char self[PATH_MAX];
	Dl_info info;

	if (!dladdr(&tv_engine, &info) || !realpath(info.dli_fname, self))
		return false;
	*strrchr(self, '/') = '\0';
	if (snprintf(engine_path, sizeof engine_path, "%s/" ENGINE, self) < (int)sizeof engine_path)
		return true;
	*engine_path = '\0';
	errno = ENAMETOOLONG;
	return false;
}

/* Returns a memfd that holds a copy of the engine, or -1. */
static int copy_engine(void)
{
	int from = open(engine_path, O_RDONLY | O_CLOEXEC);
	int to = from < 0 ? -1 : memfd_create(ENGINE, MFD_CLOEXEC);
	ssize_t n = -1;
	struct rlimit limit;

	getrlimit(RLIMIT_FSIZE, &limit); /* a write that starts there kills */
	while (to >= 0 && (errno = EFBIG, (rlim_t)lseek(to, 0, SEEK_CUR) < limit.rlim_cur) && (n = sendfile(to, from, NULL, INT_MAX)) > 0)
		;
	int reason = errno;
	if (from >= 0)
		close(from);
	if (to >= 0 && n)
		close(to);
	errno = reason;
	return n ? -1 : to;
}

/*
 * The loader gives back the library that it already has under the same name or inode, which in a
 * child is the parent's dead one. So a child opens a copy, by a name that no ancestor used.
 */
static int open_engine(void)
{
	char name[PATH_MAX];

	if (!tv_generation) {
		library = dlopen(engine_path, RTLD_NOW | RTLD_LOCAL);
		return library ? 0 : explain(dlerror());
	}
	if (tv_generation > sizeof name / 2)
		return complain("too many generations of forks");
	int copy = copy_engine();
	if (copy < 0)
		return explain(strerror(errno));
	memset(name, '/', tv_generation);
	snprintf(name + tv_generation, sizeof name - tv_generation, "proc/self/fd/%d", copy);
	library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
	close(copy);
	return library ? 0 : explain(dlerror());
}

static int bind_engine(void)
{
#define BIND(name, parameters) \
	if (!(tv_engine.name = (__typeof__(tv_engine.name))dlsym(library, "tv_go_" #name))) \
		return complain(dlerror());
	TV_CALLS(BIND)
	if (!(launch = dlsym(library, "tv_launch")) || !(room = dlsym(library, "tv_room")) || !(detach = dlsym(library, "tv_detach")))
		return complain(dlerror());
	return 0;
}

int tv_check_room(void)
{
	return tv_result(room());
}

void tv_detach_engine(void)
{
	detach();
}

static void before_fork(void)
{
	pthread_mutex_lock(&loading);
	tv_descriptors_before_fork();
}

static void after_fork_in_parent(void)
{
	tv_descriptors_in_parent();
	pthread_mutex_unlock(&loading);
}

static void after_fork_in_child(void)
{
	tv_descriptors_in_child();
	tv_contexts_in_child();
	if (launched) {
		loaded = launched = false;
		library = NULL;
		tv_generation++;
		tv_place = TV_NEW_THREAD;
		tv_standby.switcher = 0;
	}
	pthread_mutex_unlock(&loading);
}

static void watch_forks(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* The runtime's threads inherit the signal mask, and so take none of the program's signals. */
static int load(void)
{
	sigset_t all, mask;
	struct tv_descriptors descriptors;

	/* /etc/ld.so.preload reaches these too, and their caller's settings name files to write. */
	if (getauxval(AT_SECURE))
		return tv_cannot_start(EPERM, "the program is setuid or setgid, or has file capabilities");
	if (!*engine_path && !find_engine())
		return complain(strerror(errno));
	tv_guard_handlers();
	tv_find_thread_count();
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	int rc = launched ? 0 : (library ? 0 : open_engine()) ?: bind_engine() ?: launch();
	launched = !rc;
	rc = rc ?: TV_CALL_AT(tv_generation, start, tv_open_mailbox(), &descriptors);
	if (!rc)
		tv_use_table(descriptors.bits);
	__atomic_store_n(&loaded, !rc, __ATOMIC_RELEASE);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	return rc;
}

int tv_load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int cancel;

	if (tv_loaded())
		return 0;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&loading);
	int rc = loaded ? 0 : load();
	pthread_mutex_unlock(&loading);
	pthread_setcancelstate(cancel, NULL);
	return rc;
}
