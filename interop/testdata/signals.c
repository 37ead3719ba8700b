/* signals CASE: handlers run when, where and with the mask that they should. */
#include "signals.h"

#include <execinfo.h>
#include <poll.h>
#include <setjmp.h>
#include <sys/epoll.h>
#include <sys/select.h>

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

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(stacks), CASE(registers), CASE(actions), CASE(old_actions), CASE(masks), CASE(wait_masks), CASE(in_order),
		CASE(verbs_in_handlers), CASE(posts_in_handlers), CASE(jumps), CASE(children), { 0 },
	};

	return run_case(cases, argc, argv);
}
