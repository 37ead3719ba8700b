/* faults CASE: the program's faults are its own to repair, block or die of. */
#include "signals.h"

#include <sys/mman.h>
#include <sys/ptrace.h>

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

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(repaired_faults), CASE(fatal_faults), CASE(blocked_faults), { 0 },
	};

	return run_case(cases, argc, argv);
}
