/* process CASE: what a program may do with its descriptors, its children and its limits. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "pair.h"

enum { MIB = 1 << 20, HARD = 4096 };

static void limit(int resource, rlim_t soft, rlim_t hard)
{
	MUST(!setrlimit(resource, &(struct rlimit){ soft, hard }));
}

static void limit_softly(int resource, rlim_t soft)
{
	struct rlimit old;

	MUST(!getrlimit(resource, &old));
	limit(resource, soft < old.rlim_max ? soft : old.rlim_max, old.rlim_max);
}

static bool is_open(int fd)
{
	return fcntl(fd, F_GETFD) >= 0;
}

static int count_open(int first, int end)
{
	int n = 0;

	while (first < end)
		n += is_open(first++);
	return n;
}

static void in_child(void (*run)(void))
{
	int status;
	pid_t child = fork();

	if (!child)
		run(), exit(0);
	MUST(waitpid(child, &status, 0) == child && status == 0);
}

static struct ibv_context *try_open(void)
{
	return ibv_open_device(ibv_get_device_list(NULL)[0]);
}

static void works(void)
{
	struct pair p = connected_pair(64);

	copy_once(&p, 32);
}

/* A file that shows whether anybody has read or written it. */
static int tripwire(void)
{
	int fd = memfd_create("tripwire", 0);

	MUST(fd >= 0 && !ftruncate(fd, 64));
	return fd;
}

static bool untouched(int fd)
{
	return lseek(fd, 0, SEEK_CUR) == 0;
}

static void refuse(int call)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, filter }));
}

static void low_numbers(void)
{
	closefrom(3);
	fcntl(0, F_SETFL, O_NONBLOCK); /* Go then polls it, before any code of ours would run */
	MUST(!access("/sys/class/infiniband", F_OK) && count_open(3, 500) == 0);
	struct pair p = connected_pair(64);
	copy_once(&p, 32);
	MUST(count_open(3, 500) == 3); /* as with a card: cmd_fd, async_fd and the channel */
	closefrom(3);
	works();
}

static void low_limit(void)
{
	limit(RLIMIT_NOFILE, 1024, 1024);
	low_numbers();
}

static void old_kernel(void)
{
	refuse(SYS_close_range);
	low_numbers();
}

static void close_each(void)
{
	for (int fd = 3; fd < HARD; fd++)
		close(fd);
}

static void close_all(void)
{
	limit(RLIMIT_NOFILE, HARD, HARD);
	struct pair p = connected_pair(64);
	for (int way = 0; way < 5; way++) {
		int file = tripwire();

		MUST(dup2(file, HARD - 1) >= 0);
		if (way == 0)
			close_each();
		if (way == 1)
			closefrom(3);
		if (way == 2)
			MUST(!close_range(3, ~0U, 0));
		if (way == 3)
			MUST(!syscall(SYS_close_range, 3, ~0U, 0));
		for (int fd = 3; way == 4 && fd < HARD; fd++)
			syscall(SYS_close, fd);
		MUST(!is_open(file) && !is_open(HARD - 1));
		copy_once(&p, 32);
		works();
	}
}

static void replace_all(void)
{
	limit(RLIMIT_NOFILE, HARD, HARD);
	struct pair p = connected_pair(64);
	int file = tripwire(), refused = 0;
	copy_once(&p, 32);
	for (int fd = 3; fd < HARD - 64; fd++)
		if (dup2(file, fd) < 0)
			MUST(errno == EBUSY && fd >= FD_SETSIZE && ++refused < 32);
	MUST(!ibv_req_notify_cq(p.cq, 0));
	copy_once(&p, 32);
	MUST(!ibv_close_device(p.context) && untouched(file) && count_open(3, FD_SETSIZE) == FD_SETSIZE - 3);
}

static void closed_channels(void)
{
	struct pair p = connected_pair(64);
	struct rdma_event_channel *cm = rdma_create_event_channel();
	int file = tripwire(), numbers[] = { p.channel->fd, p.context->async_fd, p.context->cmd_fd, cm->fd };
	struct ibv_async_event event;
	struct ibv_cq *cq;
	struct stat status;
	void *context;

	MUST(!close(numbers[0]) && !close_range(numbers[1], numbers[1], 0));
	for (int i = 0; i < 4; i++)
		MUST(dup2(file, numbers[i]) == numbers[i]);
	MUST(!ibv_req_notify_cq(p.cq, 0));
	copy_once(&p, 32);
	MUST(ibv_get_cq_event(p.channel, &cq, &context) && errno == EBADF);
	MUST(ibv_get_async_event(p.context, &event) && errno == EBADF);
	MUST(!ibv_close_device(p.context) && untouched(file));
	for (int i = 0; i < 4; i++)
		MUST(!fstat(numbers[i], &status) && S_ISREG(status.st_mode));
	MUST(write(numbers[3], "text", 4) == 4);
}

/* A channel that gets the number of one that was closed keeps it when that one is destroyed. */
static void reused_number(void)
{
	struct ibv_context *context = try_open();
	struct ibv_comp_channel *first = ibv_create_comp_channel(context);

	close(first->fd);
	struct ibv_comp_channel *second = ibv_create_comp_channel(context);
	MUST(second->fd == first->fd && !ibv_destroy_comp_channel(first) && is_open(second->fd));
}

/* The engine dials and accepts in the background, while the program takes and frees the lowest numbers. */
static void busy_numbers(void)
{
	int file = tripwire();
	struct pair p = connected_pair(64);
	int lowest = dup(file);
	struct ibv_wc wc;

	for (int i = 0; i < 300; i++) {
		struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };

		MUST((p.qp[0] = ibv_create_qp(p.pd, &init)) && (p.qp[1] = ibv_create_qp(p.pd, &init)));
		aim(p.qp[0], address_of(&p, 1));
		aim(p.qp[1], address_of(&p, 0));
		MUST(!post(&p, IBV_WR_RDMA_WRITE, 0, 0, 0));
		do {
			close(lowest);
			MUST(close(lowest) && errno == EBADF);
			MUST(dup2(file, lowest) == lowest && untouched(lowest));
		} while (!ibv_poll_cq(p.cq, 1, &wc));
		MUST(wc.status == IBV_WC_SUCCESS && !ibv_destroy_qp(p.qp[0]) && !ibv_destroy_qp(p.qp[1]));
	}
}

static void has_usual_limit(void)
{
	struct rlimit now;

	MUST(!getrlimit(RLIMIT_NOFILE, &now) && now.rlim_cur == 100);
}

static void soft_limit(void)
{
	limit(RLIMIT_NOFILE, 100, HARD);
	struct pair p = connected_pair(64);
	for (int i = 0; i < 100; i++) {
		struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };

		MUST((p.qp[0] = ibv_create_qp(p.pd, &init)) && (p.qp[1] = ibv_create_qp(p.pd, &init)));
		aim(p.qp[0], address_of(&p, 1));
		aim(p.qp[1], address_of(&p, 0));
		copy_once(&p, 32);
	}
	MUST(count_open(100, HARD) > 200);
	has_usual_limit();
	in_child(has_usual_limit);
	MUST(!system("[ $(ulimit -n) = 100 ]"));
}

static struct rdma_cm_id *bound_id(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	MUST(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (struct sockaddr *)&address));
	return id;
}

static struct rdma_cm_id *await(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(id->channel, &event) && event->event == type);
	id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

/* Connects with librdmacm's own context and protection domain, and writes. */
static void connect_to_self(void)
{
	static char text[2][8] = { "written" };
	struct rdma_cm_id *listener = bound_id(), *client = bound_id();
	struct ibv_qp_init_attr one = { .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 } }, other = one;

	MUST(!rdma_listen(listener, 1) && !rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), 10000));
	MUST(!rdma_resolve_route(await(client, RDMA_CM_EVENT_ADDR_RESOLVED), 10000));
	MUST(!rdma_create_qp(await(client, RDMA_CM_EVENT_ROUTE_RESOLVED), NULL, &one) && !rdma_connect(client, NULL));
	struct rdma_cm_id *server = await(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	MUST(!rdma_create_qp(server, NULL, &other) && !rdma_accept(server, NULL));
	await(client, RDMA_CM_EVENT_ESTABLISHED);
	struct pair p = { .qp = { client->qp }, .memory = text[0], .mr = ibv_reg_mr(client->pd, text, sizeof text, RIGHTS) };
	MUST(p.mr && !post(&p, IBV_WR_RDMA_WRITE, 8, (uintptr_t)text[1], p.mr->rkey));
	MUST(next(client->send_cq).status == IBV_WC_SUCCESS && !strcmp(text[1], "written"));
	*text[1] = 0;
}

static void listed_then_forked(void)
{
	rdma_free_devices(rdma_get_devices(NULL));
	in_child(connect_to_self);
}

static void connect_in_two_generations(void)
{
	connect_to_self();
	in_child(connect_to_self);
}

static void connected_then_forked(void)
{
	connect_to_self();
	in_child(connect_in_two_generations);
	connect_to_self();
}

static struct pair parents;
static struct rdma_cm_id *parents_id;

static void use_inherited(void)
{
	struct pair p = parents;
	struct ibv_port_attr port;
	struct ibv_wc wc;

	MUST(is_open(p.channel->fd) && is_open(parents_id->channel->fd) && count_open(FD_SETSIZE, HARD) == 0);
	MUST(!ibv_query_port(p.context, 1, &port) && fcntl(p.context->async_fd, F_GETFL) & O_NONBLOCK);
	MUST(post(&p, IBV_WR_SEND, 0, 0, 0) == EIO && ibv_poll_cq(p.cq, 1, &wc) < 0 && ibv_dereg_mr(p.mr) == EIO);
	MUST(ibv_destroy_comp_channel(p.channel) == EIO && rdma_listen(parents_id, 1) && errno == EIO);
	rdma_destroy_event_channel(parents_id->channel);

	MUST((p.cq = ibv_create_cq(p.context, 16, NULL, NULL, 0)) && (p.mr = ibv_reg_mr(p.pd, p.memory, 64, RIGHTS)));
	struct ibv_qp_init_attr init = { .send_cq = p.cq, .recv_cq = p.cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	MUST((p.qp[0] = ibv_create_qp(p.pd, &init)) && (p.qp[1] = ibv_create_qp(p.pd, &init)));
	aim(p.qp[0], address_of(&p, 1));
	aim(p.qp[1], address_of(&p, 0));
	copy_once(&p, 32);
	MUST(!ibv_close_device(p.context));
}

static void queue_first(void)
{
	struct ibv_cq *cq = ibv_create_cq(parents.context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = parents.cq, .qp_type = IBV_QPT_RC };

	MUST(cq && !ibv_create_qp(parents.pd, &init) && errno == EIO);
	MUST(!ibv_create_cq(parents.context, 1, NULL, parents.channel, 0) && errno == EIO);
}

static void close_inherited(void)
{
	int fd = parents.context->async_fd;

	MUST(!ibv_close_device(parents.context) && !is_open(fd));
}

static void inherited(void)
{
	limit(RLIMIT_NOFILE, HARD, HARD);
	parents = connected_pair(64);
	parents_id = bound_id();
	MUST(!ibv_destroy_cq(ibv_create_cq(parents.context, 1, NULL, NULL, 0)));
	fcntl(parents.context->async_fd, F_SETFL, O_NONBLOCK);
	copy_once(&parents, 32);
	in_child(use_inherited);
	in_child(queue_first);
	in_child(close_inherited);
	copy_once(&parents, 32);
	MUST(!rdma_listen(parents_id, 1));
}

/* Each limit in turn gives an errno or a device that works, and a refusal is not for good. */
static void climb(int resource, rlim_t from, rlim_t step, int code)
{
	rlim_t value = from;

	for (limit_softly(resource, value); !try_open(); limit_softly(resource, value += step))
		MUST(errno == code && value < from + 200 * step);
	MUST(value > from);
	limit_softly(resource, value + 16 * step);
	works();
}

static void few_addresses(void) { climb(RLIMIT_AS, 16 * MIB, 16 * MIB, ENOMEM); }
static void little_data(void) { climb(RLIMIT_DATA, 8 * MIB, 4 * MIB, ENOMEM); }
static void few_descriptors(void) { closefrom(3), climb(RLIMIT_NOFILE, 3, 1, EMFILE); }

/* RLIMIT_NPROC does not bind root, so this has the kernel refuse every thread. */
static void no_threads(void)
{
	refuse(SYS_clone3), refuse(SYS_clone);
	MUST(!try_open() && errno == EAGAIN && !try_open());
}

static long status_kib(const char *format)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[256];
	long value = 0;

	while (fgets(line, sizeof line, status) && sscanf(line, format, &value) != 1)
		;
	fclose(status);
	return value;
}

static void fill(int resource, const char *usage)
{
	struct pair p = connected_pair(64);
	static struct ibv_srq *made[60000];
	struct ibv_recv_wr *bad, wr = { 0 };
	int n = 0;

	copy_once(&p, 32);
	limit_softly(resource, status_kib(usage) * 1024 + 8 * MIB);
	while ((made[n] = ibv_create_srq(p.pd, &(struct ibv_srq_init_attr){ .attr = { 4096, 1, 0 } }))) {
		for (int i = 0; i < 4096; i++)
			MUST(!ibv_post_srq_recv(made[n], &wr, &bad));
		MUST(++n < 60000);
	}
	MUST(errno == ENOMEM);
	copy_once(&p, 32);
	while (n)
		MUST(!ibv_destroy_srq(made[--n]));
	limit_softly(resource, RLIM_INFINITY);
	works();
}

static void addresses_run_out(void) { fill(RLIMIT_AS, "VmSize: %ld"); }
static void data_runs_out(void) { fill(RLIMIT_DATA, "VmData: %ld"); }

/* Makes enough garbage for many collections, while only C points to the contexts and their objects. */
static void collections(void)
{
	struct ibv_context *idle = try_open();
	struct ibv_pd *pd = ibv_alloc_pd(idle);
	struct pair p = connected_pair(64);
	struct ibv_recv_wr *bad, wr = { 0 };

	for (int i = 0; i < 300; i++) {
		struct ibv_srq *srq = ibv_create_srq(p.pd, &(struct ibv_srq_init_attr){ .attr = { 4096, 1, 0 } });

		for (int n = 0; n < 4096; n++)
			MUST(!ibv_post_srq_recv(srq, &wr, &bad));
		MUST(!ibv_destroy_srq(srq));
	}
	MUST(status_kib("VmHWM: %ld") < 64 * 1024);
	copy_once(&p, 32);
	MUST(!ibv_dealloc_pd(pd) && !ibv_close_device(idle));
}

static void threads_run_out(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 1, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAGAIN),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	MUST(try_open() && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &(struct sock_fprog){ 5, filter }));
	collections();
	connect_to_self();
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(low_numbers), CASE(low_limit), CASE(old_kernel), CASE(close_all), CASE(replace_all),
		CASE(closed_channels), CASE(reused_number), CASE(busy_numbers), CASE(soft_limit), CASE(listed_then_forked), CASE(connected_then_forked),
		CASE(inherited), CASE(few_addresses), CASE(little_data), CASE(few_descriptors), CASE(no_threads),
		CASE(addresses_run_out), CASE(data_runs_out), CASE(collections), CASE(threads_run_out), { 0 },
	};

	return run_case(cases, argc, argv);
}
