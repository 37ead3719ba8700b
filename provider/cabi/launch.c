/*
 * Starts the Go runtime, on our terms. Left to itself it starts as the library is loaded, obeys
 * variables that were meant for the program, and ends the process if it lacks anything.
 */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launch.h"
#include "runtime_limits.h"

/*
 * As it starts, the runtime reserves 1.2 GiB of addresses, mostly for indexes of its heap, and makes
 * 40 MiB writable. It runs the Ps that it is given here on as many threads, and more that block.
 */
enum { ADDRESSES_MIB = 1400, DATA_MIB = 48, STACK_MIB = 2 };
/* The spares are for 8 Ps, 4 workers, the poller and the mailbox. */
enum { LEAST_THREADS = 12, THREADS = 24, SPARE_THREADS = 14 };
#define PS "GOMAXPROCS=8"

int tv_spare_threads;

/* For package netpoll. */
static char poller_set[32], poller_bell[32];

static bool wanted, started;
static sem_t ready;

int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument);

bool tv_may_start_thread(void)
{
	return started || (started = wanted);
}

/*
 * The runtime's constructor notes its arguments, and makes the thread that does the rest. It has no
 * name that we can link to. Those before it can be run twice.
 */
static bool construct_again(char **vector)
{
	extern const char __ehdr_start[] __attribute__((visibility("hidden")));
	void (*const *constructors)(int, char **, char **) = NULL;
	size_t count = 0;

	for (const ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == DT_INIT_ARRAY)
			constructors = (const void *)(__ehdr_start + entry->d_un.d_ptr);
		else if (entry->d_tag == DT_INIT_ARRAYSZ)
			count = entry->d_un.d_val / sizeof *constructors;
	wanted = true;
	for (size_t i = 0; i < count && !started; i++)
		constructors[i](1, vector, vector + 2);
	return started;
}

static bool is_for_go_programs(const char *variable)
{
	static const char *const names[] = { "GODEBUG=", "GOGC=", "GOMAXPROCS=", "GOMEMLIMIT=" };

	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		if (!strncmp(variable, names[i], strlen(names[i])))
			return true;
	return false;
}

/* Returns arguments, environment and auxiliary vector, laid out as by the kernel. The runtime keeps them. */
static char **make_vector(void)
{
	static const unsigned long passed[] = { AT_PAGESZ, AT_HWCAP, AT_HWCAP2, AT_SECURE, AT_SYSINFO_EHDR };
	enum { PASSED = sizeof passed / sizeof *passed, OTHERS = 6 + 2 * (PASSED + 2) };
	static char seed[16];
	size_t count = 0;

	while (environ && environ[count])
		count++;
	char **vector = calloc(count + OTHERS, sizeof *vector);
	if (!vector)
		return NULL;
	vector[0] = "tcpverbs";
	char **next = vector + 2;
	*next++ = PS;
	*next++ = poller_set;
	*next++ = poller_bell;
	for (size_t i = 0; i < count && environ[i]; i++)
		if (!is_for_go_programs(environ[i]))
			*next++ = environ[i];
	next++;
	for (size_t i = 0; i < PASSED; i++) {
		*next++ = (char *)passed[i];
		*next++ = (char *)getauxval(passed[i]);
	}
	if (getrandom(seed, sizeof seed, GRND_NONBLOCK) == sizeof seed) {
		*next++ = (char *)AT_RANDOM;
		*next++ = seed;
	}
	return vector;
}

static void *wait_for(void *semaphore)
{
	while (sem_wait(semaphore))
		;
	return NULL;
}

static int add_tls(struct dl_phdr_info *library, size_t size, void *total)
{
	(void)size;
	for (int i = 0; i < library->dlpi_phnum; i++)
		if (library->dlpi_phdr[i].p_type == PT_TLS)
			*(size_t *)total += library->dlpi_phdr[i].p_memsz + library->dlpi_phdr[i].p_align;
	return 0;
}

/* Goroutines have stacks of their own. libc takes the program's thread-local variables out of this one. */
static size_t stack_size;

static void choose_stack_size(void)
{
	stack_size = STACK_MIB << 20;
	dl_iterate_phdr(add_tls, &stack_size);
}

int __real_pthread_attr_init(pthread_attr_t *attr);

/* The runtime would follow ulimit -s, which is for the program's threads and can be vast. */
__attribute__((visibility("hidden"))) int __wrap_pthread_attr_init(pthread_attr_t *attr)
{
	return __real_pthread_attr_init(attr) ?: pthread_attr_setstacksize(attr, stack_size);
}

/* Returns how many threads could be had at once, up to THREADS. */
static int try_threads(void)
{
	pthread_t threads[THREADS];
	pthread_attr_t attr;
	sem_t done;
	int count = 0;

	sem_init(&done, 0, 0);
	__wrap_pthread_attr_init(&attr);
	while (count < THREADS && !__real_pthread_create(&threads[count], &attr, wait_for, &done))
		count++;
	pthread_attr_destroy(&attr);
	for (int i = 0; i < count; i++)
		sem_post(&done);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	return count;
}

static bool has_memory(size_t size, int protection)
{
	void *memory = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return memory != MAP_FAILED && !munmap(memory, size);
}

static bool is_limited(int resource)
{
	struct rlimit limit;

	return !getrlimit(resource, &limit) && limit.rlim_cur != RLIM_INFINITY;
}

/* Takes what the runtime will, to learn whether it is there, and keeps only the reserve. */
static int check_limits(void)
{
	choose_stack_size();
	size_t data = ((size_t)DATA_MIB << 20) + THREADS * stack_size;
	if (!tv_take_reserve() || !has_memory(((size_t)ADDRESSES_MIB << 20) + data, PROT_NONE) ||
	    !has_memory(data, PROT_READ | PROT_WRITE)) {
		char cause[200];

		snprintf(cause, sizeof cause,
			 "it needs %zu MiB of address space (ulimit -v), of which %zu MiB are data (ulimit -d), and cannot have them",
			 ADDRESSES_MIB + TV_RESERVE_MIB + (data >> 20), TV_RESERVE_DATA_MIB + (data >> 20));
		return tv_cannot_start(ENOMEM, cause);
	}
	int threads = try_threads();
	if (threads < LEAST_THREADS)
		return tv_cannot_start(EAGAIN, "it cannot have the 12 threads that it needs; raise ulimit -u, or the cgroup's pids.max");
	/* malloc gives each thread 64 MiB of addresses, which are better left to a program that is short of them. */
	tv_spare_threads = threads < THREADS || is_limited(RLIMIT_AS) ? 0 : SPARE_THREADS;
	return 0;
}

/* The soft limit is raised while the runtime starts. Left so, it would let the program's select overflow and reach its children. */
static struct rlimit descriptor_limit;

void tv_restore_descriptor_limit(void)
{
	if (descriptor_limit.rlim_cur != descriptor_limit.rlim_max)
		setrlimit(RLIMIT_NOFILE, &descriptor_limit);
}

/* Moves fd to least or above, or closes it. */
static int move_up(int fd, int least)
{
	int high = fd < 0 ? -1 : syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, least), reason = errno;

	if (fd >= 0)
		syscall(SYS_close, fd);
	errno = reason;
	return high;
}

/*
 * Makes the descriptors of the runtime's poller, about where package fds will put the others. It
 * goes round libc, whose names librspreload takes over, under a lock that our caller may hold.
 */
static int make_poller(int *set, int *bell)
{
	enum { USUAL_FLOOR = 8192 };

	rlim_t most = descriptor_limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ most, most });
	*set = move_up(syscall(SYS_epoll_create1, EPOLL_CLOEXEC), most / 2 < USUAL_FLOOR ? most / 2 : USUAL_FLOOR);
	*bell = *set < 0 ? -1 : move_up(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), *set);
	if (*bell < 0 || syscall(SYS_epoll_ctl, *set, EPOLL_CTL_ADD, *bell, &(struct epoll_event){ 0 }))
		return tv_cannot_start(errno, errno == EMFILE || errno == ENFILE ? TV_NO_DESCRIPTORS : strerror(errno));
	snprintf(poller_set, sizeof poller_set, "TV_POLLER_SET=%d", *set);
	snprintf(poller_bell, sizeof poller_bell, "TV_POLLER_BELL=%d", *bell);
	return 0;
}

void tv_launched(void)
{
	sem_post(&ready);
}

int tv_launch(void)
{
	char **vector = make_vector();
	int set = -1, bell = -1;

	getrlimit(RLIMIT_NOFILE, &descriptor_limit);
	sem_init(&ready, 0, 0);
	int rc = vector ? check_limits() ?: make_poller(&set, &bell) : tv_cannot_start(ENOMEM, strerror(ENOMEM));
	if (!rc && !construct_again(vector))
		rc = tv_cannot_start(ELIBBAD, "the engine was built with a Go whose runtime it cannot start");
	if (!rc) {
		wait_for(&ready);
		return 0;
	}
	if (set >= 0)
		syscall(SYS_close, set);
	if (bell >= 0)
		syscall(SYS_close, bell);
	tv_restore_descriptor_limit();
	tv_drop_reserve();
	free(vector);
	return rc;
}
