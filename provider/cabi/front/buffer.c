/*
 * Buffers and ibv_reg_mr_ex, which are newer than the oldest header that we build with. The types
 * are declared here under our own names, so that a newer header does not clash with them.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "front.h"

struct buffer {
	struct ibv_pd *pd;
	void *addr;
	size_t size;
};

enum { HAS_IOVA = 1 << 0, HAS_ADDR = 1 << 1, HAS_FD = 1 << 2, HAS_FD_OFFSET = 1 << 3, HAS_BUFFER = 1 << 5 };

struct mr_init_attr {
	size_t length;
	int access;
	uint64_t comp_mask;
	uint64_t iova;
	void *addr;
	int fd;
	uint64_t fd_offset;
	void *dmah;
	struct buffer *buffer;
};

TV_EXPORT void *alloc_buf(struct ibv_pd *, size_t, struct buffer **) __asm__("ibv_alloc_buf");
TV_EXPORT void free_buf(struct buffer *) __asm__("ibv_free_buf");
TV_EXPORT struct ibv_mr *reg_mr_ex(struct ibv_pd *, struct mr_init_attr *) __asm__("ibv_reg_mr_ex");
TV_EXPORT struct ibv_mr *reg_buf_mr(struct ibv_pd *, struct buffer *, void *, size_t, int) __asm__("ibv_reg_buf_mr");

void *alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **handle)
{
	struct buffer *buffer = malloc(sizeof *buffer);

	if (!buffer)
		return NULL;
	void *addr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (addr == MAP_FAILED)
		return tv_created(buffer, errno);
	*buffer = (struct buffer){ pd, addr, size };
	*handle = buffer;
	return addr;
}

void free_buf(struct buffer *buffer)
{
	munmap(buffer->addr, buffer->size);
	free(buffer);
}

static bool holds(const struct buffer *buffer, const void *addr, size_t length)
{
	size_t offset = (uintptr_t)addr - (uintptr_t)buffer->addr;

	return offset <= buffer->size && length <= buffer->size - offset;
}

static struct ibv_mr *refuse(struct ibv_pd *pd, int code, const char *reason)
{
	tv_refuse(pd->context, "ibv_reg_mr_ex", code, reason);
	return NULL;
}

struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct mr_init_attr *attr)
{
	if (attr->comp_mask == (HAS_IOVA | HAS_FD | HAS_FD_OFFSET))
		return ibv_reg_dmabuf_mr(pd, attr->fd_offset, attr->length, attr->iova, attr->fd, attr->access);
	if (attr->comp_mask & ~(HAS_IOVA | HAS_ADDR | HAS_FD | HAS_FD_OFFSET | HAS_BUFFER))
		return refuse(pd, EOPNOTSUPP, "DMA handles are not supported");
	if (attr->comp_mask & (HAS_FD | HAS_FD_OFFSET))
		return refuse(pd, EINVAL, "a dma-buf takes an fd, an fd_offset and an iova, and nothing else");
	if (!(attr->comp_mask & HAS_ADDR))
		return refuse(pd, EINVAL, "comp_mask lacks IBV_REG_MR_MASK_ADDR");
	if (attr->comp_mask & HAS_BUFFER && (attr->buffer->pd != pd || !holds(attr->buffer, attr->addr, attr->length)))
		return refuse(pd, EINVAL, "the buffer is of another protection domain, or does not hold the range");
	uint64_t iova = attr->comp_mask & HAS_IOVA ? attr->iova : (uintptr_t)attr->addr;
	return ibv_reg_mr_iova2(pd, attr->addr, attr->length, iova, attr->access);
}

struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length, int access)
{
	struct mr_init_attr attr = {
		.length = length, .access = access, .comp_mask = HAS_ADDR | HAS_BUFFER, .addr = addr, .buffer = buffer
	};

	return reg_mr_ex(pd, &attr);
}
