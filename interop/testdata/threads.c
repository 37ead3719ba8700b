/* threads CASE: threads may start, be cancelled, switch stacks and end. */
#include "signals.h"

#include <limits.h>
#include <ucontext.h>

static void *use_device(void *unused)
{
	copy_once(&p, 32);
	return unused;
}

/* The runtime unblocks these on each thread that it starts or adopts. */
static void pending(void)
{
	const int numbers[] = { SIGCHLD, SIGPROF, SIGRTMIN };
	pthread_t thread;

	for (int i = 0; i < 3; i++)
		mask(SIG_BLOCK, numbers[i]), kill(getpid(), numbers[i]);
	p = connected_pair(64);
	MUST(!pthread_create(&thread, NULL, use_device, NULL) && !pthread_join(thread, NULL));
	for (int i = 0; i < 3; i++) {
		sigset_t one = just(numbers[i]);
		MUST(sigtimedwait(&one, NULL, &(struct timespec){ 0 }) == numbers[i]);
		MUST(sigtimedwait(&one, NULL, &(struct timespec){ 0 }) == -1);
	}
}

static void clean_up(void *count)
{
	poll_nothing();
	__atomic_add_fetch((int *)count, 1, __ATOMIC_SEQ_CST);
}

static int polling, cleaned;

/* Before glibc 2.41, only asynchronous cancellation sends a signal to a running thread. */
static void *poll_for_ever(void *unused)
{
	pthread_cleanup_push(clean_up, &cleaned);
	poll_nothing();
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	for (__atomic_add_fetch(&polling, 1, __ATOMIC_SEQ_CST);;)
		poll_nothing();
	pthread_cleanup_pop(0);
	return unused;
}

static pthread_t start_polling(void)
{
	int before = polling;
	pthread_t thread;

	MUST(!pthread_create(&thread, NULL, poll_for_ever, NULL));
	while (__atomic_load_n(&polling, __ATOMIC_SEQ_CST) == before)
		usleep(100);
	return thread;
}

static void cancel(pthread_t thread)
{
	void *result;

	MUST(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

static void cancellation(void)
{
	p = connected_pair(64);
	for (int i = 1; i <= 100; i++) {
		cancel(start_polling());
		MUST(cleaned == i);
	}
	copy_once(&p, 32);
}

/* glibc has every thread make the call, the runtime's too, by a signal. */
static void identities(void)
{
	p = connected_pair(64);
	pthread_t thread = start_polling();
	for (int i = 0; i < 100; i++)
		MUST(!setuid(getuid()));
	cancel(thread);
	copy_once(&p, 32);
}

static long reads(void)
{
	FILE *file = fopen("/proc/thread-self/io", "r");
	long count;

	MUST(file && fscanf(file, "rchar: %*d wchar: %*d syscr: %ld", &count) == 1 && !fclose(file));
	return count;
}

/* To find the main thread's stack, libc reads /proc/self/maps. */
static void poll_without_reading(void)
{
	long before = reads();

	for (int i = 0; i < 1000; i++)
		poll_nothing();
	MUST(reads() - before < 100);
	signal(SIGUSR1, note);
	MUST(!raise(SIGUSR1) && ran_below(__builtin_frame_address(0)));
	copy_once(&p, 32);
}

static void coroutines(void)
{
	static char stack[1 << 17];
	ucontext_t home, coroutine;

	p = connected_pair(64);
	getcontext(&coroutine);
	coroutine.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof stack };
	coroutine.uc_link = &home;
	makecontext(&coroutine, poll_without_reading, 0);
	MUST(!swapcontext(&home, &coroutine) && caught == 1);
}

static void at_exit(void)
{
	copy_once(&p, 32);
	_exit(40 + caught);
}

static void *outlive(void *main_thread)
{
	MUST(!pthread_join((pthread_t)main_thread, NULL));
	copy_once(&p, 32);
	caught++;
	return NULL;
}

static void leave_alone(void)
{
	p = connected_pair(64);
	atexit(at_exit);
	pthread_exit(NULL);
}

static void leave_first(void)
{
	pthread_t thread;

	MUST(!pthread_create(&thread, NULL, outlive, (void *)pthread_self()));
	leave_alone();
}

static void last_thread(void)
{
	MUST(WEXITSTATUS(status_of(leave_alone)) == 40);
	MUST(WEXITSTATUS(status_of(leave_first)) == 41);
}

static pthread_key_t keys[2]; /* one comes before the device's in each round of destructors, and one after */
static struct plan {
	pthread_key_t key;
	long first_round; /* 0 is the thread's body */
} plan;

static void call_from_destructor(void *value)
{
	long round = (long)value;
	struct ibv_port_attr port;

	if (round >= plan.first_round) {
		MUST(!ibv_query_port(p.context, 1, &port));
		copy_once(&p, 32);
		poll_nothing();
	}
	MUST(blocked(SIGHUP) && !blocked(SIGINT));
	pthread_setspecific(plan.key, (void *)(round + 1));
}

static void *end_slowly(void *unused)
{
	mask(SIG_BLOCK, SIGHUP);
	if (!plan.first_round)
		poll_nothing();
	pthread_setspecific(plan.key, (void *)1);
	return unused;
}

static long resident_kib(int *mappings)
{
	FILE *file = fopen("/proc/self/smaps", "r");
	char line[4200];
	long total = 0, kib;

	for (*mappings = 0; fgets(line, sizeof line, file);)
		if (sscanf(line, "Anonymous: %ld", &kib) == 1)
			total += kib, ++*mappings;
	fclose(file);
	return total;
}

static void destructors(void)
{
	enum { THREADS = 150 };

	pthread_key_create(&keys[0], call_from_destructor);
	p = connected_pair(64);
	pthread_key_create(&keys[1], call_from_destructor);
	for (int i = 0; i < 2 * (PTHREAD_DESTRUCTOR_ITERATIONS + 1); i++) {
		int before, after;
		long memory = resident_kib(&before);

		plan = (struct plan){ keys[i % 2], i / 2 };
		for (int n = 0; n < THREADS; n++) {
			pthread_t thread;

			MUST(!pthread_create(&thread, NULL, end_slowly, NULL) && !pthread_join(thread, NULL));
		}
		/* The first threads also pay for what is made once. */
		MUST(resident_kib(&after) - memory < THREADS * 10 || !i);
		MUST(after - before < THREADS / 2);
	}
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(pending), CASE(cancellation), CASE(identities), CASE(coroutines), CASE(last_thread), CASE(destructors), { 0 },
	};

	return run_case(cases, argc, argv);
}
