/* GPU memory in requests. With no argument it lists its cases. They run alike on a GPU and on standin.c. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cases.h"
#include "buffers.h"

enum { ROOM = 3 * MAPPING };

static char *noise(size_t size)
{
	static uint64_t state = 1, *bytes;

	MUST((bytes = realloc(bytes, size + 8)));
	for (size_t i = 0; i <= size / 8; i++)
		bytes[i] = state = state * 6364136223846793005 + 1;
	return (char *)bytes;
}

static void expect(struct buffer b, const char *bytes, size_t size)
{
	char *found = malloc(size);

	get(b, found, size);
	MUST(!memcmp(found, bytes, size));
	free(found);
}

/* Checks the bytes on either side too. */
static void carry(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct buffer source, struct buffer target, size_t size)
{
	char *bytes = noise(size + 2);

	put(target, bytes, size + 2);
	for (size_t i = 1; i <= size; i += 1 + i / 64)
		bytes[i]++;
	bytes[size]++;
	put(source, bytes + 1, size);
	target.at++;
	opcode == IBV_WR_RDMA_READ ? request(qp, opcode, target, source, size) : request(qp, opcode, source, target, size);
	succeed(1 + (opcode == IBV_WR_SEND));
	target.at--;
	expect(target, bytes, size + 2);
}

static void transfers(void)
{
	const size_t sizes[] = { 1, 8, 1025, (256 << 10) + 3, 2 * MAPPING + 12345 };
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	struct buffer host = make(HOST, ROOM), device = make(DEVICE, ROOM);

	for (enum kind kind = DEVICE; kind < KINDS; kind++) {
		struct buffer b = make(kind, ROOM);

		for (int i = 0; i < 5 * 3; i++) {
			carry(pair.qp[0], opcodes[i % 3], from(b, MAPPING - 5), host, sizes[i / 3] % (2 * MAPPING));
			carry(pair.qp[0], opcodes[i % 3], kind == DEVICE ? host : device, from(b, 7), sizes[i / 3]);
		}
	}
}

/* A receive has its start on the host and the rest on the last GPU, and a send comes from the first. */
static void scattered(void)
{
	enum { HEAD = 100, BODY = 600000 };
	struct buffer head = make(HOST, MAPPING), source = make(DEVICE, MAPPING);
	char *bytes = noise(HEAD + BODY);
	int count;

	put(source, bytes, HEAD + BODY);
	CU(cuDeviceGetCount(&count));
	use_gpu(count - 1);
	struct buffer body = make(VIRTUAL, MAPPING);
	struct ibv_sge list[] = { element(head, HEAD), element(body, BODY) }, whole = element(source, HEAD + BODY);
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = list, .num_sge = 2 };
	struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND, .sg_list = &whole, .num_sge = 1 };
	MUST(!ibv_post_recv(pair.qp[1], &receive, &bad_receive) && !ibv_post_send(pair.qp[0], &send, &bad));
	succeed(1);
	expect(head, bytes, HEAD);
	expect(body, bytes + HEAD, BODY);
}

/* Two QPs add to one word, and their results land on the GPU too. */
static void atomics(void)
{
	enum { EACH = 100 };
	struct buffer counter = make(DEVICE, MAPPING), results = make(VIRTUAL, MAPPING);
	uint64_t found[2 * EACH], zero = 0;
	bool seen[2 * EACH] = { 0 };

	put(counter, &zero, 8);
	for (int i = 0; i < 2 * EACH; i++)
		request(pair.qp[i % 2], IBV_WR_ATOMIC_FETCH_AND_ADD, from(results, 8 * i), counter, 8);
	succeed(2 * EACH);
	get(results, found, sizeof found);
	for (int i = 0; i < 2 * EACH; i++) {
		MUST(found[i] < 2 * EACH && !seen[found[i]]);
		seen[found[i]] = true;
	}
	MUST(word_of(counter) == 2 * EACH);
}

static struct ibv_qp *new_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = { .send_cq = pair.cq, .recv_cq = pair.cq, .qp_type = type, .cap = { 16, 16, 1, 1, 0 } };
	struct ibv_qp *qp = ibv_create_qp(pair.pd, &init);

	MUST(qp);
	return qp;
}

static void datagrams(void)
{
	struct buffer source = make(DEVICE, MAPPING), target = make(DEVICE, MAPPING);
	struct ibv_qp *qp = new_qp(IBV_QPT_UD);
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 7 };
	struct ibv_ah_attr route = { .is_global = 1, .port_num = 1, .grh.dgid = address_of(&pair, 0).gid };
	char *bytes = noise(8000);

	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	MUST(a.qp_state++ && !ibv_modify_qp(qp, &a, IBV_QP_STATE) && a.qp_state++ && !ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN));
	put(source, bytes, 8000);
	for (int i = 0; i < 8; i++) {
		struct ibv_sge sge = element(from(source, 1000 * i), 1000), into = element(from(target, 1040 * i), 1040);
		struct ibv_recv_wr *bad_receive, receive = { .sg_list = &into, .num_sge = 1 };
		struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1, .wr.ud = { ibv_create_ah(pair.pd, &route), qp->qp_num, 7 } };

		MUST(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad));
	}
	succeed(8);
	for (int i = 0; i < 8; i++)
		expect(from(target, 1040 * i + 40), bytes + 1000 * i, 1000);
}

/* NCCL reads one byte through a QP that is aimed at itself. It and libfabric may register a dma-buf, by its address. */
static void flushing_read(void)
{
	struct buffer host = make(HOST, MAPPING), device = make(DEVICE, MAPPING);
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);

	MUST(!ibv_reg_dmabuf_mr(pair.pd, 0, 0, 0, -1, 0) && errno == EBADF); /* their probe, under TCPVERBS_GPU_DIRECT */
	MUST((device.mr = ibv_reg_dmabuf_mr(pair.pd, 0, MAPPING, device.at, open("/dev/null", O_RDONLY), RIGHTS)));
	aim(qp, (struct address){ .gid = address_of(&pair, 0).gid, .qpn = qp->qp_num });
	carry(qp, IBV_WR_RDMA_READ, device, host, 1);
}

static const char kernels[] = ".version 7.0\n.target sm_75\n.address_size 64\n"
			      ".visible .entry spin(.param .u64 flag, .param .u64 data, .param .u64 seen) {\n"
			      ".reg .b64 %f, %d, %s, %v;\n.reg .pred %p;\n"
			      "ld.param.u64 %f, [flag];\nld.param.u64 %d, [data];\nld.param.u64 %s, [seen];\n"
			      "AGAIN:\nld.volatile.u64 %v, [%f];\nsetp.eq.u64 %p, %v, 0;\n@%p bra AGAIN;\n"
			      "membar.sys;\nld.volatile.u64 %v, [%d];\nst.u64 [%s], %v;\nret;\n}\n"
			      ".visible .entry crash() {\ntrap;\n}\n";

static void launch(const char *name, void **parameters)
{
	CUmodule module;
	CUfunction function;

	CU(cuModuleLoadData(&module, kernels));
	CU(cuModuleGetFunction(&function, module, name));
	CU(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
}

/* A kernel spins on a write's last word, and then reads the one before. */
static void spinning_kernel(void)
{
	enum { SIZE = 1 << 20 };
	struct buffer source = make(HOST, MAPPING), target = make(DEVICE, MAPPING), seen = from(target, SIZE);
	CUdeviceptr flag = target.at + SIZE - 8, data = flag - 8;

	put(target, (void *)source.at, SIZE);
	put(source, noise(SIZE), SIZE);
	launch("spin", (void *[]){ &flag, &data, &seen.at });
	request(pair.qp[0], IBV_WR_RDMA_WRITE, source, target, SIZE);
	succeed(1);
	CU(cuCtxSynchronize());
	MUST(word_of(seen) == word_of(from(source, SIZE - 16)));
}

/* The caller has another context current than its memory's, and is capturing a graph. */
static void undisturbed(void)
{
	struct buffer host = make(HOST, MAPPING), device = { .kind = DEVICE };
	CUcontext mine, current;
	CUdevice handle;
	CUstream stream;
	CUgraph graph;

	CU(cuMemAlloc_v2(&device.at, MAPPING));
	CU(cuDeviceGet(&handle, 0));
	CU(cuCtxCreate_v2(&mine, 0, handle));
	CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	CU(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	MUST((device.mr = ibv_reg_mr(pair.pd, (void *)device.at, MAPPING, RIGHTS)));
	request(pair.qp[0], IBV_WR_RDMA_WRITE, host, device, MAPPING);
	succeed(1);
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
	CU(cuThreadExchangeStreamCaptureMode(&mode));
	CU(cuCtxGetCurrent(&current));
	CU(cuStreamEndCapture(stream, &graph));
	MUST(current == mine && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

/* The memory is freed as soon as each call that ends its use returns, with writes still on their way. */
static void ending_in_flight(void)
{
	for (int how = 0; how < 4; how++) {
		pair = connected_pair(8);
		struct buffer host = make(HOST, ROOM), device = make(DEVICE, ROOM);
		struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };

		for (int i = 0; i < 8; i++)
			how == 3 ? request(pair.qp[0], IBV_WR_RDMA_WRITE, device, host, ROOM) : request(pair.qp[0], IBV_WR_RDMA_WRITE, host, device, ROOM);
		succeed(1);
		MUST(!(how == 1 ? ibv_destroy_qp(pair.qp[1]) : how == 2 ? ibv_modify_qp(pair.qp[1], &error, IBV_QP_STATE) : ibv_dereg_mr(device.mr)));
		CU(cuMemFree_v2(device.at));
		usleep(20000);
	}
}

/* Each kind of request fails on a buffer that lose has spoiled, on a pair of its own. */
static void failing(enum kind kind, void (*lose)(struct buffer), bool once)
{
	static const struct {
		enum ibv_wr_opcode opcode;
		bool local;
		enum ibv_wc_status status;
	} ways[] = {
		{ IBV_WR_RDMA_WRITE, false, IBV_WC_REM_ACCESS_ERR }, { IBV_WR_RDMA_WRITE, true, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_READ, false, IBV_WC_REM_ACCESS_ERR }, { IBV_WR_RDMA_READ, true, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_SEND, false, IBV_WC_LOC_PROT_ERR }, { IBV_WR_ATOMIC_FETCH_AND_ADD, false, IBV_WC_REM_ACCESS_ERR },
	};

	for (size_t i = 0; i < (once ? 1 : sizeof ways / sizeof *ways); i++) {
		pair = connected_pair(8);
		struct buffer host = make(HOST, MAPPING), far = make(kind, MAPPING);

		request(pair.qp[0], IBV_WR_RDMA_WRITE, host, far, 8);
		succeed(1);
		lose(far);
		request(pair.qp[0], ways[i].opcode, ways[i].local ? far : host, ways[i].local ? host : far, 8);
		MUST(next(pair.cq).status == ways[i].status);
	}
}

static void reallocate(struct buffer b)
{
	CU(cuMemFree_v2(b.at));
	CU(cuMemAlloc_v2(&b.at, MAPPING));
}

static void remap(struct buffer b)
{
	CU(cuMemUnmap(b.at, MAPPING));
	map_at(b.at);
}

static void freed(void)
{
	failing(DEVICE, reallocate, false);
	failing(VIRTUAL, remap, false);
}

static void renew_context(struct buffer unused)
{
	static CUcontext context;
	CUdevice device;

	(void)unused;
	CU(context ? cuCtxDestroy_v2(context) : 0);
	CU(cuDeviceGet(&device, 0));
	CU(cuCtxCreate_v2(&context, 0, device));
}

static void reset_primary(struct buffer unused)
{
	CUdevice device;

	(void)unused;
	CU(cuDeviceGet(&device, 0));
	CU(cuDevicePrimaryCtxReset_v2(device));
	use_gpu(0);
}

/* The virtual memory API's memory outlives a reset, and our stream does not. */
static void destroyed_context(void)
{
	failing(VIRTUAL, reset_primary, true);
	renew_context((struct buffer){ 0 });
	failing(DEVICE, renew_context, false);
}

static void crash(struct buffer unused)
{
	(void)unused;
	launch("crash", NULL);
	MUST(cuCtxSynchronize());
}

static void driver_error(void)
{
	failing(DEVICE, crash, true);
}

/* A child can neither use its parent's region nor register the memory again, and the parent goes on. */
static void forked(void)
{
	struct buffer host = make(HOST, MAPPING), device = make(DEVICE, MAPPING);
	int status;

	carry(pair.qp[0], IBV_WR_RDMA_WRITE, host, device, 5000);
	if (!fork()) {
		pair = connected_pair(8);
		MUST(!ibv_reg_mr(pair.pd, (void *)device.at, MAPPING, RIGHTS) && errno == EFAULT);
		request(pair.qp[0], IBV_WR_RDMA_WRITE, device, make(HOST, MAPPING), 8);
		_exit(next(pair.cq).status != IBV_WC_LOC_PROT_ERR);
	}
	MUST(wait(&status) > 0 && !status);
	carry(pair.qp[0], IBV_WR_RDMA_WRITE, host, device, 5000);
}

static void past_the_end(void)
{
	CUdeviceptr at;

	CU(cuMemAddressReserve(&at, 2 * MAPPING, 0, 0, 0));
	map_at(at);
	MUST(!ibv_reg_mr(pair.pd, (void *)at, MAPPING + 1, RIGHTS) && errno == EFAULT);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(transfers), CASE(scattered), CASE(atomics), CASE(datagrams), CASE(flushing_read), CASE(spinning_kernel), CASE(undisturbed),
		CASE(ending_in_flight), CASE(freed), CASE(destroyed_context), CASE(driver_error), CASE(forked), CASE(past_the_end), { 0 },
	};

	for (const struct test_case *c = cases; argc == 1 && c->name; c++)
		puts(c->name);
	if (argc == 1)
		return 0;
	pair = connected_pair(8);
	use_gpu(0);
	return run_case(cases, argc, argv);
}
