/* ucx_am OURS THEIRS: swaps checked active and tagged messages with a peer, which it meets by those two paths. */
#include <malloc.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "must.h"

enum { SIZES = 21, LARGEST = 1 << (SIZES - 1) };

static unsigned char pattern[LARGEST + SIZES];
static ucp_worker_h worker;
static int received;

/* Message n is the 2^n bytes of the pattern from n on, and has n for its header. */
static ucs_status_t check(void *unused, const void *header, size_t header_size, void *data, size_t size, const ucp_am_recv_param_t *how)
{
	int n;

	(void)unused, (void)how;
	MUST(header_size == sizeof n);
	memcpy(&n, header, sizeof n);
	MUST(n >= 0 && n < SIZES && size == (size_t)1 << n && !memcmp(data, pattern + n, size));
	received |= 1 << n;
	return UCS_OK;
}

static void finish(ucs_status_ptr_t request)
{
	MUST(!UCS_PTR_IS_ERR(request));
	while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
		ucp_worker_progress(worker);
	MUST(!request || ucp_request_check_status(request) == UCS_OK);
}

/* Each round's buffers have the last one's addresses and other pages, so the registration cache must hear of free. */
static void swap_new_buffers(ucp_ep_h peer)
{
	MUST(mallopt(M_MMAP_THRESHOLD, LARGEST / 2));
	for (int round = 0; round < 4; round++) {
		unsigned char *from = malloc(LARGEST), *to = malloc(LARGEST);

		MUST(from && to);
		memcpy(from, pattern + round, LARGEST);
		void *receive = ucp_tag_recv_nbx(worker, to, LARGEST, round, -1, &(ucp_request_param_t){ 0 });
		finish(ucp_tag_send_nbx(peer, from, LARGEST, round, &(ucp_request_param_t){ 0 }));
		finish(receive);
		MUST(!memcmp(to, pattern + round, LARGEST));
		free(from);
		free(to);
	}
}

/* Leaves bytes for the peer under a name, and returns what it has left under the same. */
static void *swap(char **paths, const char *name, const void *bytes, size_t size)
{
	static char theirs[1 << 16];
	char path[4096];
	FILE *file;

	snprintf(path, sizeof path, "%s.%s", paths[0], name);
	MUST((file = fopen(paths[0], "w")) && fwrite(bytes, 1, size, file) == size && !fclose(file) && !rename(paths[0], path));
	snprintf(path, sizeof path, "%s.%s", paths[1], name);
	while (!(file = fopen(path, "r")))
		if (!ucp_worker_progress(worker))
			usleep(1000);
	MUST(fread(theirs, 1, sizeof theirs, file) > 0 && !fclose(file));
	return theirs;
}

int main(int argc, char **argv)
{
	ucp_context_h context;
	ucp_address_t *address;
	ucp_ep_h peer;
	size_t size;

	for (size_t i = 0; i < sizeof pattern; i++)
		pattern[i] = rand();
	MUST(argc == 3 && !ucp_init(&(ucp_params_t){ .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM | UCP_FEATURE_TAG }, NULL, &context));
	MUST(!ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &worker) && !ucp_worker_get_address(worker, &address, &size));
	MUST(!ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){
		.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = check }));
	MUST(!ucp_ep_create(worker, &(ucp_ep_params_t){
		.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = swap(argv + 1, "address", address, size) }, &peer));

	swap_new_buffers(peer);
	for (int n = 0; n < SIZES; n++)
		finish(ucp_am_send_nbx(peer, 0, &n, sizeof n, pattern + n, (size_t)1 << n,
				       &(ucp_request_param_t){ .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER }));
	while (received != (1 << SIZES) - 1)
		ucp_worker_progress(worker);
	puts("all data is right");
	swap(argv + 1, "done", "", 1);
	return 0;
}
