/* Protection domains, memory regions, device memory and memory windows. */
#include <stdlib.h>

#include "context.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

TV_EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct tv_pd *pd = calloc(1, sizeof(struct tv_domain));

	if (!pd)
		return NULL;
	pd->ibv.context = context;
	return tv_created(pd, tv_may_create(context) ?: TV_CALL(context, alloc_pd, tv_context(context), pd));
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct tv_td *td = calloc(1, sizeof *td);

	if (!td)
		return NULL;
	td->ibv.context = context;
	return tv_created(td, attr->comp_mask ? tv_refuse(context, "ibv_alloc_td", EINVAL, "unknown comp_mask") : 0);
}

static int dealloc_td(struct ibv_td *td)
{
	bool used = __atomic_load_n(&((struct tv_td *)td)->users, __ATOMIC_ACQUIRE);

	return tv_destroyed(td, used ? tv_refuse(td->context, "ibv_dealloc_td", EBUSY, "a parent domain still uses the thread domain") : 0);
}

/* A device may pass over a parent domain's allocators. */
static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
	enum { KNOWN = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT };
	struct tv_pd *pd = calloc(1, sizeof(struct tv_domain));

	if (!pd)
		return NULL;
	if (!attr->pd || attr->comp_mask & ~KNOWN)
		return tv_created(pd, tv_refuse(context, "ibv_alloc_parent_domain", EINVAL, "no pd, or unknown comp_mask"));
	pd->ibv.context = context;
	((struct tv_domain *)pd)->parent_of = (struct tv_pd *)attr->pd;
	int rc = tv_may_create(attr->pd->context) ?: TV_CALL(context, alloc_parent_domain, (struct tv_pd *)attr->pd, pd);
	if (!rc && (((struct tv_domain *)pd)->td = (struct tv_td *)attr->td))
		__atomic_add_fetch(&((struct tv_td *)attr->td)->users, 1, __ATOMIC_RELAXED);
	return tv_created(pd, rc);
}

TV_EXPORT int ibv_dealloc_pd(struct ibv_pd *pd)
{
	struct tv_td *td = ((struct tv_domain *)pd)->td;
	int rc = tv_take_over(pd->context) ?: TV_CALL(pd->context, dealloc_pd, (struct tv_pd *)pd);

	if (!rc && td)
		__atomic_sub_fetch(&td->users, 1, __ATOMIC_RELEASE);
	return tv_destroyed(pd, rc);
}

/* Makes a region by the engine's call of that name, which takes the rest after the domain and the region. */
#define REGISTER(domain, start, size, name, ...) \
	({ \
		struct tv_mr *mr_ = calloc(1, sizeof *mr_); \
		if (mr_) \
			mr_->ibv = (struct ibv_mr){ .context = domain->context, .pd = domain, .addr = start, .length = size }; \
		mr_ ? tv_created(mr_, tv_may_create(domain->context) ?: TV_CALL(domain->context, name, (struct tv_pd *)domain, mr_, ##__VA_ARGS__)) : NULL; \
	})

TV_EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
	return REGISTER(pd, addr, length, reg_mr, iova, access);
}

TV_EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

TV_EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

static struct ibv_mr *alloc_null_mr(struct ibv_pd *pd)
{
	return REGISTER(pd, NULL, SIZE_MAX, alloc_null_mr);
}

TV_EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	return REGISTER(pd, (void *)offset, length, reg_dmabuf_mr, fd, iova, access);
}

static int memcpy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *host, size_t length)
{
	return TV_CALL(dm->context, copy_dm, (struct tv_dm *)dm, offset, (void *)host, length, true);
}

static int memcpy_from_dm(void *host, struct ibv_dm *dm, uint64_t offset, size_t length)
{
	return TV_CALL(dm->context, copy_dm, (struct tv_dm *)dm, offset, host, length, false);
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
	struct tv_dm *dm = calloc(1, sizeof *dm);

	if (!dm)
		return NULL;
	dm->ibv = (struct ibv_dm){ .context = context, .memcpy_to_dm = memcpy_to_dm, .memcpy_from_dm = memcpy_from_dm };
	return tv_created(dm, tv_may_create(context) ?: TV_CALL(context, alloc_dm, tv_context(context), dm, attr));
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length, unsigned access)
{
	return tv_inherited(dm->context) ? tv_created(NULL, EIO) : REGISTER(pd, NULL, length, reg_dm_mr, (struct tv_dm *)dm, offset, access);
}

static int free_dm(struct ibv_dm *dm)
{
	return tv_destroyed(dm, TV_CALL(dm->context, free_dm, (struct tv_dm *)dm));
}

/* A refusal leaves the region as it was, which is what IBV_REREG_MR_ERR_INPUT promises. */
TV_EXPORT int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	if (flags & IBV_REREG_MR_CHANGE_PD && pd && tv_take_over(pd->context))
		return IBV_REREG_MR_ERR_INPUT;
	if (TV_CALL(mr->context, rereg_mr, (struct tv_mr *)mr, flags, (struct tv_pd *)pd, (uintptr_t)addr, length, access))
		return IBV_REREG_MR_ERR_INPUT;
	if (flags & IBV_REREG_MR_CHANGE_PD)
		mr->pd = pd;
	if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
		mr->addr = addr;
		mr->length = length;
	}
	return 0;
}

TV_EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
	return tv_destroyed(mr, TV_CALL(mr->context, dereg_mr, (struct tv_mr *)mr));
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list,
		     uint32_t count)
{
	return TV_CALL(pd->context, advise_mr, (struct tv_pd *)pd, advice, flags, list, count);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct tv_mw *mw = calloc(1, sizeof *mw);

	if (!mw)
		return NULL;
	mw->ibv = (struct ibv_mw){ .context = pd->context, .pd = pd, .type = type };
	return tv_created(mw, tv_may_create(pd->context) ?: TV_CALL(pd->context, alloc_mw, (struct tv_pd *)pd, mw));
}

static int dealloc_mw(struct ibv_mw *mw)
{
	return tv_destroyed(mw, TV_CALL(mw->context, dealloc_mw, (struct tv_mw *)mw));
}

void tv_set_memory_ops(struct verbs_context *verbs)
{
	verbs->alloc_parent_domain = alloc_parent_domain;
	verbs->context.ops.alloc_mw = alloc_mw;
	verbs->context.ops.dealloc_mw = dealloc_mw;
	verbs->alloc_td = alloc_td;
	verbs->dealloc_td = dealloc_td;
	verbs->alloc_null_mr = alloc_null_mr;
	verbs->alloc_dm = alloc_dm;
	verbs->reg_dm_mr = reg_dm_mr;
	verbs->free_dm = free_dm;
	verbs->advise_mr = advise_mr;
}
