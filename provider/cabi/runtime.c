/*
 * Fits the Go runtime into a process that is not ours. The engine is linked with --wrap for these
 * functions, so only the runtime's own calls come here. interop/runtime_test.go checks that they do.
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "host.h"
#include "launch.h"
#include "runtime_limits.h"

#define HIDDEN __attribute__((visibility("hidden")))

int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument);
int __real_pthread_key_create(pthread_key_t *key, void (*destructor)(void *));

/* The linker's names for the two ends of this library's code. */
extern HIDDEN const char __ehdr_start[], __etext[];

/* NULL when something other than the front has loaded the engine. */
static const struct tv_host *host;

/* Runs before the runtime's own constructor. The front need not be in the global scope. */
__attribute__((constructor(101))) static void find_host(void)
{
	void *front = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);

	if (front)
		host = dlsym(front, "tv_host");
}

bool tv_engine_on_valgrind(void)
{
	return host && host->on_valgrind();
}

/*
 * The runtime installs no handlers and sees none. Its own would swallow the program's SIGURG, which
 * a Go program needs to preempt itself, and would stay behind in a forked child where the runtime
 * is dead. The front passes it the faults of its own code.
 */
HIDDEN int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	if (old)
		*old = (struct sigaction){ .sa_handler = SIG_DFL };
	if (host && action && number == SIGSEGV)
		host->catch_faults(action->sa_sigaction, __ehdr_start, __etext);
	return 0;
}

/*
 * The runtime asks for the bounds of a caller's stack whenever a call comes from outside those that
 * it has, as each from a coroutine does, and for the main thread libc then reads /proc/self/maps.
 * The bounds serve only to report an overflow, which a guard page does too.
 */
HIDDEN void __wrap_x_cgo_getstackbound(uintptr_t bounds[2])
{
	bounds[0] = 1 << 12;
	bounds[1] = INTPTR_MAX;
}

static pthread_key_t thread_key;
static void (*drop_thread)(void *);

void tv_detach(void)
{
	void *g = pthread_getspecific(thread_key);

	if (g) {
		pthread_setspecific(thread_key, NULL);
		drop_thread(g);
	}
}

static void end_thread(void *g)
{
	pthread_setspecific(thread_key, g); /* libc has just cleared it */
	if (host)
		host->end_thread();
	tv_detach();
}

/* The runtime has one key, whose destructor releases a caller's thread. That thread may be standing by. */
HIDDEN int __wrap_pthread_key_create(pthread_key_t *key, void (*destructor)(void *))
{
	int rc = __real_pthread_key_create(key, end_thread);

	drop_thread = destructor;
	thread_key = *key;
	return rc;
}

/*
 * Go needs the default floating-point modes, and never sets them: its collector would trap on a
 * program's unmasked exception. Returns the state that was replaced. front/standby.c has the data path's.
 */
#if defined(__x86_64__)
typedef uint32_t float_state;
#define GO_FLOATS 0x1f80

static float_state swap_floats(float_state next)
{
	float_state old;

	__asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(old) : "m"(next) : "memory");
	return old;
}
#else
typedef struct {
	uint64_t control, status;
} float_state;
#define GO_FLOATS (float_state){ 0 }

static float_state swap_floats(float_state next)
{
	float_state old;

	__asm__ volatile("mrs %0, fpcr; mrs %1, fpsr; msr fpcr, %2; msr fpsr, %3"
			 : "=&r"(old.control), "=&r"(old.status) : "r"(next.control), "r"(next.status) : "memory");
	return old;
}
#endif

void __real_crosscall2(void (*function)(void *), void *arguments, int size, size_t context);

/* Each function that Go exports enters the runtime here. */
HIDDEN void __wrap_crosscall2(void (*function)(void *), void *arguments, int size, size_t context)
{
	float_state programs = swap_floats(GO_FLOATS);

	__real_crosscall2(function, arguments, size, context);
	swap_floats(programs);
}

struct start {
	void *(*run)(void *), *argument;
	unsigned long slack;
};

static void *start_thread(void *allocated)
{
	struct start start = *(struct start *)allocated;

	free(allocated);
	swap_floats(GO_FLOATS);
	prctl(PR_SET_TIMERSLACK, start.slack);
	return host ? host->run_thread(start.run, start.argument) : start.run(start.argument);
}

/*
 * The runtime's second thread is its monitor, which with the usual timer slack wakes so often that
 * a spinning program's p99 triples. The others must keep the usual: they nap for microseconds while
 * they hand goroutines over.
 */
HIDDEN int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
	enum { MONITOR = 2, MONITOR_SLACK_NS = 4000000, USUAL_SLACK_NS = 50000 };
	static int made;
	__auto_type create = host ? host->create_thread : __real_pthread_create;

	if (!tv_may_start_thread())
		return 0;
	unsigned long slack = __atomic_add_fetch(&made, 1, __ATOMIC_RELAXED) == MONITOR ? MONITOR_SLACK_NS : USUAL_SLACK_NS;
	for (int refusals = 1;; tv_wait_for_thread(refusals++)) {
		struct start *start = malloc(sizeof *start);

		if (!start)
			continue;
		*start = (struct start){ run, argument, slack };
		if (!create(thread, attr, start_thread, start))
			return 0;
		free(start);
	}
}
