/* Moves data in and out of a dma-buf that vgem has exported, and watches through a mapping of its own. */
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pair.h"

enum { SIZE = 1 << 20, OFFSET = 4096 + 8, LENGTH = SIZE - OFFSET, IOVA = 0x70008 };

/* The structs are drm_mode_create_dumb and drm_prime_handle, whose header Debian keeps in another package. */
static int export(int flags)
{
	struct { uint32_t height, width, bits, flags, handle, pitch; uint64_t size; } buffer = { .height = SIZE / 4096, .width = 1024, .bits = 32 };
	int card = open("/dev/dri/card0", O_RDWR);

	MUST(!ioctl(card, _IOWR('d', 0xB2, buffer), &buffer));
	struct { uint32_t handle, flags; int32_t fd; } prime = { buffer.handle, flags, -1 };
	MUST(!ioctl(card, _IOWR('d', 0x2D, prime), &prime) && !close(card));
	return prime.fd;
}

int main(void)
{
	struct pair p = connected_pair(SIZE);
	int fd = export(O_RDWR), read_only = export(O_RDONLY);
	char *view = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(p.pd, OFFSET, LENGTH, IOVA, fd, RIGHTS);

	MUST(view != MAP_FAILED && mr);
	MUST(!ibv_reg_dmabuf_mr(p.pd, OFFSET, LENGTH + 1, IOVA, fd, RIGHTS) && errno == EINVAL);
	MUST(!ibv_reg_dmabuf_mr(p.pd, 0, SIZE, 0, read_only, RIGHTS) && errno == EACCES);
	MUST(ibv_reg_dmabuf_mr(p.pd, 0, SIZE, 0, read_only, IBV_ACCESS_REMOTE_READ) && !close(fd));

	for (int i = 0; i < LENGTH; i++)
		p.memory[i] = rand();
	MUST(!post(&p, IBV_WR_RDMA_WRITE, LENGTH, IOVA, mr->rkey) && next(p.cq).status == IBV_WC_SUCCESS);
	MUST(!memcmp(view + OFFSET, p.memory, LENGTH) && !view[OFFSET - 1]);

	memset(view + OFFSET, 'x', LENGTH);
	MUST(!munmap(view, SIZE)); /* now only the region has the buffer */
	MUST(!post(&p, IBV_WR_RDMA_READ, LENGTH, IOVA, mr->rkey) && next(p.cq).status == IBV_WC_SUCCESS);
	MUST(p.memory[0] == 'x' && !memcmp(p.memory, p.memory + 1, LENGTH - 1));
	MUST(!ibv_dereg_mr(mr));
	puts("all data is right");
}
