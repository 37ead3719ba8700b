/* signals CASE: signals and threads behave as they do in a program that has no Go runtime in it. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

static struct pair p;
static volatile sig_atomic_t caught;
static char *volatile handler_frame;
static sigset_t handler_mask;

static void note(int number)
{
	(void)number;
	handler_frame = __builtin_frame_address(0);
	pthread_sigmask(SIG_SETMASK, NULL, &handler_mask);
	caught++;
}

static sigset_t just(int number)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, number);
	return set;
}

static void mask(int how, int number)
{
	sigset_t set = just(number);

	MUST(!sigprocmask(how, &set, NULL));
}

static bool blocked(int number)
{
	sigset_t now;

	return !pthread_sigmask(SIG_SETMASK, NULL, &now) && sigismember(&now, number);
}

static void catch(int number, void (*handler)(int, siginfo_t *, void *), int flags)
{
	MUST(!sigaction(number, &(struct sigaction){ .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags }, NULL));
}

static void tick_every(int microseconds)
{
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, microseconds }, { 0, microseconds } }, NULL);
}

static void poll_nothing(void)
{
	struct ibv_wc wc;

	MUST(ibv_poll_cq(p.cq, 1, &wc) == 0);
}

static bool ran_below(const char *frame)
{
	return handler_frame < frame && handler_frame > frame - (1 << 16);
}

static int status_of(void (*run)(void))
{
	int status;
	pid_t child = fork();

	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
		run();
		exit(0);
	}
	MUST(waitpid(child, &status, 0) == child);
	return status;
}

static void *unwound_to;

static void unwind(int number)
{
	void *frames[32];

	for (int i = backtrace(frames, 32); i--;)
		caught += number && frames[i] == unwound_to;
}

static void stacks(void)
{
	static char own[1 << 16];
	char *here = __builtin_frame_address(0);
	sigset_t both = just(SIGUSR1);
	stack_t stack;

	signal(SIGUSR1, note);
	p = connected_pair(64);
	MUST(!sigaltstack(NULL, &stack) && stack.ss_flags == SS_DISABLE);
	MUST(!raise(SIGUSR1) && ran_below(here));

	/* Two at once, each of which in turn is unwound through. */
	sigaddset(&both, SIGUSR2);
	for (int i = 0; i < 2; i++) {
		signal(SIGUSR1, i ? note : unwind);
		signal(SIGUSR2, i ? unwind : note);
		unwound_to = __builtin_return_address(0);
		caught = 0;
		MUST(!sigprocmask(SIG_BLOCK, &both, NULL) && !raise(SIGUSR1) && !raise(SIGUSR2));
		MUST(!sigprocmask(SIG_UNBLOCK, &both, NULL) && caught == 2 && ran_below(here));
	}

	MUST(!sigaltstack(&(stack_t){ .ss_sp = own, .ss_size = sizeof own }, NULL));
	poll_nothing();
	MUST(!raise(SIGUSR1) && ran_below(here));
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = note, .sa_flags = SA_ONSTACK }, NULL);
	MUST(!raise(SIGUSR1) && ran_below(own + sizeof own));

	MUST(!sigaltstack(&(stack_t){ .ss_flags = SS_DISABLE }, NULL));
	signal(SIGALRM, note);
	tick_every(200);
	for (caught = 0, handler_frame = here - 1; caught < 500; poll_nothing())
		MUST(ran_below(here));
}

static void spoil(int number)
{
	static volatile double x = 3;

	x = x * 1.5 / (number + 0.25) + 1;
	raise(SIGUSR1); /* whose frame starts where this one's did */
}

static double sum(void)
{
	double total = 0;

	for (volatile int i = 1; i < 200000; i++)
		total += 1.0 / i;
	return total;
}

static void registers(void)
{
	double right = sum();

	p = connected_pair(64);
	signal(SIGALRM, spoil);
	signal(SIGUSR1, note);
	tick_every(300);
	while (caught < 300)
		MUST(sum() == right);
}

static void actions(void)
{
	enum { FLAGS = SA_ONSTACK | SA_SIGINFO | SA_RESTART | SA_NODEFER | SA_RESETHAND };
	struct sigaction set = { .sa_handler = note, .sa_mask = just(SIGHUP), .sa_flags = SA_RESETHAND | SA_NODEFER }, got;

	sigaction(SIGUSR1, &set, NULL);
	p = connected_pair(64);
	sigaction(SIGSEGV, &set, &got);
	MUST(got.sa_handler == SIG_DFL && !(got.sa_flags & FLAGS));
	for (const int *number = (int[]){ SIGUSR1, SIGSEGV, 0 }; *number; number++) {
		MUST(!sigaction(*number, NULL, &got) && got.sa_handler == note && (got.sa_flags & FLAGS) == (set.sa_flags & FLAGS));
		MUST(sigismember(&got.sa_mask, SIGHUP) && !sigismember(&got.sa_mask, SIGINT));
		MUST(!raise(*number) && sigismember(&handler_mask, SIGHUP) && !sigismember(&handler_mask, *number));
		MUST(!sigaction(*number, NULL, &got) && got.sa_handler == SIG_DFL);
	}
	MUST(caught == 2 && sigaction(SIGKILL, &set, NULL) && errno == EINVAL && sigaction(NSIG, &set, NULL) && sigaction(-1, NULL, &got));
}

static void old_actions(void)
{
	struct sigaction got;

	p = connected_pair(64);
	MUST(signal(SIGUSR1, note) == SIG_DFL && signal(SIGUSR1, note) == note && signal(0, note) == SIG_ERR);
	MUST(!sigaction(SIGUSR1, NULL, &got) && got.sa_flags & SA_RESTART);
	MUST(!siginterrupt(SIGUSR1, 1) && !sigaction(SIGUSR1, NULL, &got) && !(got.sa_flags & SA_RESTART));
	MUST(signal(SIGUSR1, note) == note && !sigaction(SIGUSR1, NULL, &got) && !(got.sa_flags & SA_RESTART));
	MUST(sigset(SIGUSR1, SIG_HOLD) == note && !raise(SIGUSR1) && !caught && sigset(SIGUSR1, note) == SIG_HOLD && caught == 1);
	MUST(sysv_signal(SIGUSR1, note) == note && !raise(SIGUSR1) && signal(SIGUSR1, note) == SIG_DFL);
	MUST(!sigignore(SIGBUS) && !raise(SIGBUS) && signal(SIGBUS, SIG_DFL) == SIG_IGN);
}

static void masks(void)
{
	p = connected_pair(64);
	mask(SIG_BLOCK, SIGHUP);
	signal(SIGALRM, note);
	tick_every(200);
	for (int seen = 0; seen < 500; poll_nothing()) {
		if (seen == caught)
			continue;
		mask(SIG_BLOCK, SIGALRM);
		seen = caught;
		MUST(sigismember(&handler_mask, SIGALRM) && sigismember(&handler_mask, SIGHUP) && !sigismember(&handler_mask, SIGINT));
		MUST(blocked(SIGHUP) && !blocked(SIGINT));
		mask(SIG_UNBLOCK, SIGALRM);
	}
}

static void wait_masks(void)
{
	sigset_t during = just(SIGINT);
	struct epoll_event event;

	p = connected_pair(64);
	signal(SIGUSR1, note);
	mask(SIG_BLOCK, SIGUSR1);
	mask(SIG_BLOCK, SIGHUP);
	for (int way = 0; way < 4; way++) {
		raise(SIGUSR1);
		int rc = way == 0 ? sigsuspend(&during) :
			 way == 1 ? ppoll(NULL, 0, NULL, &during) :
			 way == 2 ? pselect(0, NULL, NULL, NULL, NULL, &during) :
				    epoll_pwait(epoll_create1(0), &event, 1, -1, &during);
		MUST(rc == -1 && errno == EINTR && caught == way + 1);
		MUST(sigismember(&handler_mask, SIGINT) && !sigismember(&handler_mask, SIGHUP));
		MUST(blocked(SIGUSR1) && blocked(SIGHUP) && !blocked(SIGINT));
	}
}

enum { QUEUED = 2000 };

static void count_in_order(int number, siginfo_t *info, void *context)
{
	MUST(number == SIGRTMIN && context && info->si_code == SI_QUEUE && info->si_value.sival_int == caught);
	caught++;
}

static void *queue_signals(void *unused)
{
	mask(SIG_BLOCK, SIGRTMIN);
	for (int i = 0; i < QUEUED; i++) {
		while (sigqueue(getpid(), SIGRTMIN, (union sigval){ .sival_int = i }))
			MUST(errno == EAGAIN);
		if (i % 8 == 0)
			usleep(50);
	}
	return unused;
}

static void in_order(void)
{
	pthread_t thread;

	p = connected_pair(64);
	catch(SIGRTMIN, count_in_order, 0);
	MUST(!pthread_create(&thread, NULL, queue_signals, NULL));
	while (caught < QUEUED)
		poll_nothing();
}

static void query(int number)
{
	struct ibv_port_attr port;

	MUST(number && !ibv_query_port(p.context, 1, &port) && port.state == IBV_PORT_ACTIVE);
	caught++;
}

static void verbs_in_handlers(void)
{
	p = connected_pair(1 << 16);
	signal(SIGALRM, query);
	tick_every(1000);
	while (caught < 300)
		copy_once(&p, 1 << 15);
}

/* An empty post does little but hold its queue. */
static void post_both(void)
{
	MUST(!ibv_post_recv(p.qp[0], NULL, NULL) && !ibv_post_send(p.qp[0], NULL, NULL));
}

static void post_too(int number)
{
	caught += number == SIGALRM;
	post_both();
}

static void posts_in_handlers(void)
{
	p = connected_pair(64);
	signal(SIGALRM, post_too);
	tick_every(200);
	while (caught < 1000)
		post_both();
	tick_every(0);
	copy_once(&p, 32);
}

static sigjmp_buf back;

static void jump(int number)
{
	caught++;
	siglongjmp(back, number);
}

static void jumps(void)
{
	p = connected_pair(64);
	signal(SIGALRM, jump);
	if (!sigsetjmp(back, 1))
		tick_every(200);
	while (caught < 500)
		poll_nothing();
	tick_every(0);
	copy_once(&p, 32);
}

static volatile char *page;

static void repair(int number, siginfo_t *info, void *context)
{
	MUST(context && info->si_addr == page && !mprotect((void *)page, 1, PROT_READ | PROT_WRITE));
	note(number);
}

/* As a garbage collector does. */
static void repaired_faults(void)
{
	page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	catch(SIGSEGV, repair, 0);
	p = connected_pair(64);
	for (int i = 1; i <= 100; i++) {
		*page = i;
		MUST(caught == i && *page == i && ran_below(__builtin_frame_address(0)));
		mprotect((void *)page, 1, PROT_NONE);
		copy_once(&p, 32);
	}
}

static void fault(void)
{
	p = connected_pair(64);
	page = (char *)64;
	*page = 0;
}

static void fault_ignored(void) { signal(SIGSEGV, SIG_IGN), fault(); }
static void fault_twice(void) { sysv_signal(SIGSEGV, note), fault(); }
static void fault_blocked(void) { signal(SIGSEGV, _exit), mask(SIG_BLOCK, SIGSEGV), fault(); }
static void fault_sent(void) { p = connected_pair(64), kill(getpid(), SIGSEGV); }

static void read_past_end(void)
{
	p = connected_pair(64);
	page = mmap(NULL, 1, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
	caught = *page;
}

static void fault_traced(void)
{
	MUST(!ptrace(PTRACE_TRACEME, 0, 0, 0));
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
	fault();
}

static void fatal_faults(void)
{
	siginfo_t last = { 0 };
	int status;

	for (void (**run)(void) = (void (*[])(void)){ fault, fault_ignored, fault_twice, fault_blocked, fault_sent, NULL }; *run; run++)
		MUST(WTERMSIG(status_of(*run)) == SIGSEGV);
	MUST(WTERMSIG(status_of(read_past_end)) == SIGBUS);

	/* What ends the process, and so goes in its core, is the fault itself. */
	pid_t child = fork();
	if (!child)
		fault_traced();
	while (waitpid(child, &status, 0) == child && WIFSTOPPED(status))
		MUST(!ptrace(PTRACE_GETSIGINFO, child, 0, &last) && !ptrace(PTRACE_CONT, child, 0, (long)WSTOPSIG(status)));
	MUST(WTERMSIG(status) == SIGSEGV && last.si_code == SEGV_MAPERR && last.si_addr == (void *)64);
}

static void *check_blocked(void *unused)
{
	MUST(blocked(SIGSEGV) && blocked(SIGBUS));
	return unused;
}

static void blocked_faults(void)
{
	sigset_t all, bus = just(SIGBUS);
	pthread_t thread;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	p = connected_pair(64);
	check_blocked(NULL);
	poll_nothing();
	MUST(!pthread_create(&thread, NULL, check_blocked, NULL) && !pthread_join(thread, NULL));
	poll_nothing();
	kill(getpid(), SIGBUS);
	copy_once(&p, 32);
	MUST(sigwaitinfo(&bus, NULL) == SIGBUS);
	poll_nothing();
	mask(SIG_UNBLOCK, SIGSEGV);
	MUST(!blocked(SIGSEGV) && blocked(SIGBUS));
}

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

static void raise_noted(void)
{
	MUST(!raise(SIGUSR1) && caught == 1 && blocked(SIGBUS));
	p = connected_pair(64);
	MUST(!raise(SIGUSR1) && caught == 2 && signal(SIGUSR1, SIG_DFL) == note);
}

static void children(void)
{
	p = connected_pair(64);
	signal(SIGUSR1, note);
	mask(SIG_BLOCK, SIGBUS);
	poll_nothing();
	MUST(status_of(raise_noted) == 0);
	if (!vfork()) /* Python resets its handlers so, in memory that it shares with its parent */
		_exit(signal(SIGUSR1, SIG_DFL) != note);
	MUST(!raise(SIGUSR1) && caught == 1);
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

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(stacks), CASE(registers), CASE(actions), CASE(old_actions), CASE(masks), CASE(wait_masks), CASE(in_order),
		CASE(verbs_in_handlers), CASE(posts_in_handlers), CASE(jumps), CASE(repaired_faults), CASE(fatal_faults), CASE(blocked_faults),
		CASE(pending), CASE(children), CASE(cancellation), CASE(identities), CASE(coroutines), CASE(last_thread), { 0 },
	};

	return run_case(cases, argc, argv);
}
