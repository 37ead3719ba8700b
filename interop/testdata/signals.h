/* For programs that check that signals and threads behave as they do with no Go runtime in the process. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

static struct pair p;
static volatile sig_atomic_t caught;
static char *volatile handler_frame;
static sigset_t handler_mask;

static inline void note(int number)
{
	(void)number;
	handler_frame = __builtin_frame_address(0);
	pthread_sigmask(SIG_SETMASK, NULL, &handler_mask);
	caught++;
}

static inline sigset_t just(int number)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, number);
	return set;
}

static inline void mask(int how, int number)
{
	sigset_t set = just(number);

	MUST(!sigprocmask(how, &set, NULL));
}

static inline bool blocked(int number)
{
	sigset_t now;

	return !pthread_sigmask(SIG_SETMASK, NULL, &now) && sigismember(&now, number);
}

static inline void catch(int number, void (*handler)(int, siginfo_t *, void *), int flags)
{
	MUST(!sigaction(number, &(struct sigaction){ .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags }, NULL));
}

static inline void tick_every(int microseconds)
{
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, microseconds }, { 0, microseconds } }, NULL);
}

static inline void poll_nothing(void)
{
	struct ibv_wc wc;

	MUST(ibv_poll_cq(p.cq, 1, &wc) == 0);
}

static inline bool ran_below(const char *frame)
{
	return handler_frame < frame && handler_frame > frame - (1 << 16);
}

static inline int status_of(void (*run)(void))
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
