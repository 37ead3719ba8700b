/* guest CASE: ways in which a library with a Go runtime in it could disturb the program around it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

static volatile sig_atomic_t caught;
static pid_t main_thread;

static int entries(const char *path)
{
	DIR *folder = opendir(path);
	int n = 0;

	while (readdir(folder))
		n++;
	closedir(folder);
	return n;
}

static void succeeded(pid_t child)
{
	int status;

	MUST(waitpid(child, &status, 0) == child && status == 0);
}

static void inert(void)
{
	int descriptors = entries("/proc/self/fd");

	ibv_free_device_list(ibv_get_device_list(NULL));
	MUST(entries("/proc/self/task") == 3 && entries("/proc/self/fd") == descriptors);
}

static void greedy_handler(int number)
{
	volatile char room[40000];

	for (size_t i = 0; i < sizeof room; i++)
		room[i] = number;
	MUST(gettid() == main_thread);
	caught++;
}

static void handlers(void)
{
	signal(SIGALRM, greedy_handler);
	struct pair p = connected_pair(1 << 16);
	sigaction(SIGPROF, &(struct sigaction){ .sa_handler = greedy_handler }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 500 }, { 0, 500 } }, NULL);
	setitimer(ITIMER_PROF, &(struct itimerval){ { 0, 1000 }, { 0, 1000 } }, NULL);
	while (caught < 1000)
		copy_once(&p, 1 << 15);
}

static void dispositions(void)
{
	struct sigaction now;
	sigset_t blocked, pending;

	signal(SIGURG, greedy_handler);
	struct pair p = connected_pair(64);
	copy_once(&p, 32);
	for (int number = 1; number < SIGSYS; number++)
		MUST(number == SIGURG || sigaction(number, NULL, &now) || now.sa_handler == SIG_DFL || now.sa_handler == SIG_IGN);
	kill(getpid(), SIGURG);
	MUST(caught == 1);

	/* A signal that the program's only thread blocks must find no other to take it. */
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGTERM);
	sigaddset(&blocked, SIGCHLD);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	kill(getpid(), SIGTERM);
	kill(getpid(), SIGCHLD);
	for (int i = 0; i < 100; i++)
		copy_once(&p, 32);
	MUST(!sigpending(&pending) && sigismember(&pending, SIGTERM) && sigismember(&pending, SIGCHLD));
}

static void *wait_for_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;

	MUST(ibv_get_cq_event(channel, &cq, &context) == -1);
	return NULL;
}

static void waits(void)
{
	struct pair p = connected_pair(64);
	struct pollfd watch = { p.channel->fd, POLLIN, 0 };
	struct ibv_cq *cq;
	pthread_t thread;
	void *result;

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = greedy_handler }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 20000 }, { 0, 20000 } }, NULL);
	wait_for_event(p.channel);
	MUST(errno == EINTR);
	alarm(0);

	MUST(!pthread_create(&thread, NULL, wait_for_event, p.channel));
	usleep(20000);
	MUST(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);

	fcntl(watch.fd, F_SETFL, O_NONBLOCK);
	wait_for_event(p.channel);
	MUST(errno == EAGAIN && !ibv_req_notify_cq(p.cq, 0));
	for (int i = 0; i < 64; i++)
		MUST(!post(&p, IBV_WR_RDMA_WRITE, 0, 0, 0));
	MUST(poll(&watch, 1, -1) == 1 && !ibv_get_cq_event(p.channel, &cq, &result) && cq == p.cq);
	for (int i = 0; i < 64; i++)
		MUST(next(cq).status == IBV_WC_SUCCESS);
	MUST(poll(&watch, 1, 0) == 0);
}

static void faults(void)
{
	struct pair p = connected_pair(64);
	char *hole = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *everything = ibv_reg_mr(p.pd, NULL, SIZE_MAX, RIGHTS | IBV_ACCESS_ON_DEMAND);

	signal(SIGSEGV, _exit);
	MUST(!ibv_reg_mr(p.pd, hole, 4096, 0) && errno == EFAULT);
	MUST(everything && !post(&p, IBV_WR_RDMA_WRITE, 8, (uintptr_t)hole, everything->rkey));
	MUST(next(p.cq).status == IBV_WC_REM_ACCESS_ERR);
}

static void descriptors(void)
{
	int first = dup(0);
	struct pair p = connected_pair(64);

	copy_once(&p, 32);
	MUST(p.channel->fd < FD_SETSIZE && p.context->async_fd < FD_SETSIZE);
	for (int fd = first + 1; fd < FD_SETSIZE; fd++)
		MUST(getsockname(fd, NULL, &(socklen_t){ 0 }) && errno != EFAULT);
}

static void forks(void)
{
	static int depth;
	struct pair p = connected_pair(1 << 21);

	for (int i = 0; i < 3 - depth; i++) {
		MUST(!post(&p, IBV_WR_RDMA_WRITE, 1 << 20, (uintptr_t)p.memory + (1 << 20), p.mr->rkey));
		pid_t child = fork();
		if (!child) {
			MUST(post(&p, IBV_WR_SEND, 0, 0, 0) == EIO);
			depth += 2;
			forks();
			exit(0);
		}
		MUST(next(p.cq).status == IBV_WC_SUCCESS);
		succeeded(child);
	}
	copy_once(&p, 1 << 20);
	MUST(!system("true"));
}

/* Forks a peer, and gives each of the two a pair whose first QP leads to the other. */
static pid_t split(struct pair *p, int *line)
{
	int ends[2];

	MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	pid_t child = fork();
	*line = ends[!child];
	close(ends[!!child]);
	*p = open_pair(64);
	struct address address = address_of(p, 0);
	MUST(write(*line, &address, sizeof address) > 0 && read(*line, &address, sizeof address) == sizeof address);
	aim(p->qp[0], address);
	return child;
}

static void orphan(void)
{
	struct pair p;
	int line;
	char byte;
	pid_t peer = split(&p, &line);

	if (!peer) {
		post_receive(p.qp[0]);
		next(p.cq);
		if (!fork())
			_exit(write(line, "", 1) != 1 || read(line, &byte, 1));
		pause();
	}
	MUST(!post(&p, IBV_WR_SEND, 0, 0, 0) && next(p.cq).status == IBV_WC_SUCCESS && read(line, &byte, 1) == 1);
	for (int i = 0; i < 32; i++)
		MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
	kill(peer, SIGKILL);
	for (int i = 0; i < 32; i++)
		MUST(next(p.cq).status == (i ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR));
}

static void last_word(void (*leave)(int))
{
	enum { TRIPS = 2000 };
	struct pair p;
	int line, seen = 0;
	pid_t peer = split(&p, &line);

	for (int i = 0; i <= TRIPS; i++) {
		post_receive(p.qp[0]);
		if (peer)
			MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
		for (; seen < 2 * i + 1 + (peer && i < TRIPS); seen++)
			MUST(next(p.cq).status == IBV_WC_SUCCESS);
		if (!peer && i == TRIPS)
			leave(0);
		if (!peer)
			MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
	}
	succeeded(peer);
}

static void by_exit(void) { last_word(exit); }
static void by_quick_exit(void) { last_word(_exit); }

enum { THREADS = 16, ADDS = 2000 };
static struct pair shared;
static char completions[THREADS * ADDS];
static int started;

static void *add(void *unused)
{
	for (int i = 0; i < ADDS; i++) {
		struct ibv_sge result = { (uintptr_t)shared.memory + 8, 8, shared.mr->lkey };
		struct ibv_send_wr *bad, wr = {
			.wr_id = __atomic_fetch_add(&started, 1, __ATOMIC_RELAXED), .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
			.send_flags = IBV_SEND_SIGNALED, .sg_list = &result, .num_sge = 1,
			.wr.atomic = { (uintptr_t)shared.memory, 1, 0, shared.mr->rkey },
		};
		MUST(!ibv_post_send(shared.qp[0], &wr, &bad));
		struct ibv_wc wc = next(shared.cq);
		MUST(wc.status == IBV_WC_SUCCESS && !completions[wc.wr_id]++);
	}
	return unused;
}

static void threads(void)
{
	pthread_t all[THREADS];

	shared = connected_pair(64);
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_create(&all[i], NULL, add, NULL));
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_join(all[i], NULL));
	MUST(*(uint64_t *)shared.memory == THREADS * ADDS);
}

static void limits(void)
{
	static struct ibv_send_wr chain[1025];
	struct ibv_send_wr *bad;

	MUST(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 65536, 65536 }));
	struct pair p = connected_pair(1 << 30);
	copy_once(&p, 64 << 20);

	struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap.max_inline_data = 64 };
	while (ibv_create_qp(p.pd, &init))
		init.cap.max_inline_data *= 2;
	MUST(errno == EINVAL && init.cap.max_inline_data == 1024);
	init.qp_type = IBV_QPT_DRIVER;
	init.cap.max_inline_data = 0;
	MUST(!ibv_create_qp(p.pd, &init) && errno == EOPNOTSUPP);

	char text[] = "inline";
	struct ibv_sge pieces[] = { { (uintptr_t)text, 2, 0 }, { (uintptr_t)text + 2, 5, 0 } };
	for (int i = 0; i < 1025; i++)
		chain[i] = (struct ibv_send_wr){
			.next = i < 1024 ? &chain[i + 1] : NULL, .opcode = IBV_WR_RDMA_WRITE, .sg_list = pieces, .num_sge = 2,
			.send_flags = IBV_SEND_INLINE | (i == 1023 ? IBV_SEND_SIGNALED : 0), .wr.rdma = { (uintptr_t)p.memory, p.mr->rkey },
		};
	MUST(ibv_post_send(p.qp[0], chain, &bad) == ENOMEM && bad == &chain[1024]);
	memset(text, 0, sizeof text);
	MUST(next(p.cq).status == IBV_WC_SUCCESS && !strcmp(p.memory, "inline"));
}

static void mistakes(void)
{
	struct pair p = open_pair(64);

	MUST(ibv_modify_qp(p.qp[0], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, IBV_QP_STATE | IBV_QP_PKEY_INDEX) == EINVAL);
	p = connected_pair(64);
	MUST(!post(&p, IBV_WR_RDMA_WRITE, 8, (uintptr_t)p.memory + 60, p.mr->rkey));
	MUST(next(p.cq).status == IBV_WC_REM_ACCESS_ERR);
}

/* Streams at 80 Mbit/s until it is killed. */
static void paced(void)
{
	struct pair p = connected_pair(1 << 21);

	MUST(!ibv_modify_qp_rate_limit(p.qp[0], &(struct ibv_qp_rate_limit_attr){ .rate_limit = 80000 }));
	for (;; puts("copied"), fflush(stdout))
		copy_once(&p, 1 << 20);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(inert), CASE(handlers), CASE(dispositions), CASE(waits), CASE(faults), CASE(descriptors), CASE(forks),
		CASE(orphan), CASE(by_exit), CASE(by_quick_exit), CASE(threads), CASE(limits), CASE(mistakes), CASE(paced),
		{ 0 },
	};

	main_thread = gettid();
	return run_case(cases, argc, argv);
}
