// gloo RANK SIZE FOLDER: an allreduce on Gloo's ibverbs transport.
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include "must.h"

int main(int argc, char **argv)
{
	MUST(argc == 4);
	int rank = atoi(argv[1]), size = atoi(argv[2]);
	auto device = gloo::transport::ibverbs::CreateDevice({ "tcpverbs0", 1, 0 });
	auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
	gloo::rendezvous::FileStore store(argv[3]);
	context->connectFullMesh(store, device);

	std::vector<int> data(1 << 18);
	gloo::AllreduceRingChunked<int> allreduce(context, { data.data() }, data.size());
	for (int round = 0; round < 5; round++) {
		for (size_t i = 0; i < data.size(); i++)
			data[i] = (i + round) * (rank + 1);
		allreduce.run();
		for (size_t i = 0; i < data.size(); i++)
			MUST(data[i] == int(i + round) * size * (size + 1) / 2);
	}
	puts("all data is right");

	// Gloo's destructors race its event thread. They abort unless it has seen the last
	// send complete, which nothing waits for: on Linux's rxe, in one run of five or six.
	// They also free a pair while it still posts to it. So meet the other ranks, and run none.
	store.set("done" + std::to_string(rank), { 1 });
	for (int other = 0; other < size; other++)
		store.wait({ "done" + std::to_string(other) });
	exit(0);
}
