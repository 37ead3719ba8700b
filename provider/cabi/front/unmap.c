/*
 * Tells the engine of pages that leave their addresses while they are registered. A card would
 * keep them pinned; we would otherwise write to whatever is mapped there next.
 *
 * Where the outcome is known beforehand the engine hears first, since another thread may map the
 * addresses at once. Where it hears afterwards, `regions` spares those that were registered meanwhile.
 */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "mailbox.h"

extern void *__curbrk;
static bool glibc_allocates;

/*
 * The registration caches of UCX, libfabric and Open MPI overwrite the code that dlsym gives for these names. It must
 * be libc's, which free calls too. So ours have only versions that are not the default: programs bind to those, and
 * dlsym passes over them. The versions are libc's on x86-64 and on arm64.
 */
#define PATCHED(X) X(munmap) X(mmap) X(mremap) X(madvise) X(shmat) X(shmdt) X(brk) X(sbrk)
#define HIDE(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5; .symver " #name "," #name "@GLIBC_2.17,remove");
PATCHED(HIDE)

#define WRAPPED(X) PATCHED(X) X(realloc) X(free)
#define DECLARE(name) static void *found_##name;
WRAPPED(DECLARE)
#define REAL(name) \
	((__typeof__(name) *)(__atomic_load_n(&found_##name, __ATOMIC_RELAXED) ?: tv_real(&found_##name, #name)))

/* Looked up early, because allocators call these with their locks held. */
__attribute__((constructor)) static void find_real(void)
{
	Dl_info allocator, libc;

#define FIND(name) (void)REAL(name);
	WRAPPED(FIND)
	glibc_allocates = dladdr(found_free, &allocator) && dladdr(gnu_get_libc_version, &libc) &&
			  allocator.dli_fbase == libc.dli_fbase;
}

static uintptr_t page_up(uintptr_t addr)
{
	return (addr + getpagesize() - 1) & -(uintptr_t)getpagesize();
}

/* Loses what a call with these arguments acts on. The kernel refuses a start inside a page. */
static bool lose(uint64_t regions, const void *addr, size_t length, enum tv_how how)
{
	uintptr_t start = (uintptr_t)addr, end = regions ? page_up(start + length) : 0;

	return start < end && start == page_up(start) && tv_lose(regions, start, end, how);
}

/* Loses the pages that a block no longer reaches, now that it ends earlier. */
static void shrunk(uint64_t regions, const void *end, const void *old_end)
{
	uintptr_t start = page_up((uintptr_t)end), old = page_up((uintptr_t)old_end);

	if (start < old)
		tv_lose(regions, start, old, TV_UNMAPPED);
}

TV_EXPORT int munmap(void *addr, size_t length)
{
	lose(tv_regions(), addr, length, TV_UNMAPPED);
	return REAL(munmap)(addr, length);
}

/* A failed call may or may not have unmapped the old pages, so a write to them must not pass as harmless. */
TV_EXPORT void *mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	if (flags & MAP_FIXED && !(flags & MAP_FIXED_NOREPLACE))
		lose(tv_regions(), addr, length, TV_MOVED);
	return REAL(mmap)(addr, length, protection, flags, fd, offset);
}

TV_EXPORT void *mmap64(void *addr, size_t length, int protection, int flags, int fd, off64_t offset)
{
	return mmap(addr, length, protection, flags, fd, offset);
}

TV_EXPORT void *mremap(void *addr, size_t length, size_t new_length, int flags, ...)
{
	uint64_t regions = tv_regions();
	void *to = NULL;

	if (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) {
		va_list rest;

		va_start(rest, flags);
		to = va_arg(rest, void *);
		va_end(rest);
		lose(regions, addr, length, TV_MOVED);
		lose(regions, to, flags & MREMAP_FIXED ? new_length : 0, TV_MOVED);
	} else if (new_length && new_length < length && (uintptr_t)addr == page_up((uintptr_t)addr)) {
		shrunk(regions, (char *)addr + new_length, (char *)addr + length);
	}
	void *result = REAL(mremap)(addr, length, new_length, flags, to);
	if (result != MAP_FAILED && result != addr)
		lose(regions, addr, length, TV_MOVED);
	return result;
}

TV_EXPORT int madvise(void *addr, size_t length, int advice)
{
	enum { DONTNEED_LOCKED = 24 };
	uint64_t regions = tv_regions();
	int rc = REAL(madvise)(addr, length, advice);

	if (rc || (advice != MADV_DONTNEED && advice != DONTNEED_LOCKED && advice != MADV_REMOVE))
		return rc;
	/* The call often fails, so the engine hears afterwards. A second call undoes any write in between. */
	return lose(regions, addr, length, advice == MADV_REMOVE ? TV_REMOVED : TV_EMPTIED) ? REAL(madvise)(addr, length, advice) : 0;
}

TV_EXPORT void *shmat(int id, const void *addr, int flags)
{
	struct shmid_ds segment;

	if (flags & SHM_REMAP && !shmctl(id, IPC_STAT, &segment))
		lose(tv_regions(), (char *)addr - (flags & SHM_RND ? (uintptr_t)addr % SHMLBA : 0), segment.shm_segsz, TV_MOVED);
	return REAL(shmat)(id, addr, flags);
}

TV_EXPORT int shmdt(const void *addr)
{
	tv_lose(tv_regions(), (uintptr_t)addr, 0, TV_UNMAPPED);
	return REAL(shmdt)(addr);
}

/* Gives the value of a call that may lower the program break. */
#define WATCHING_BREAK(regions, call) \
	({ \
		void *before = __atomic_load_n(&__curbrk, __ATOMIC_RELAXED); \
		__auto_type value = call; \
		void *after = __atomic_load_n(&__curbrk, __ATOMIC_RELAXED); \
		if (after < before) \
			shrunk(regions, after, before); \
		value; \
	})

TV_EXPORT int brk(void *end)
{
	uint64_t regions = tv_regions();

	return WATCHING_BREAK(regions, REAL(brk)(end));
}

TV_EXPORT void *sbrk(intptr_t change)
{
	uint64_t regions = tv_regions();

	return WATCHING_BREAK(regions, REAL(sbrk)(change));
}

/*
 * glibc's malloc unmaps by calls that cannot be wrapped. A large block has a mapping of its own, which a
 * bit in the word before it tells. Other allocators use the calls above. Returns the block's end, or NULL.
 */
__attribute__((noinline, no_sanitize_address)) static char *mapped_end(void *block)
{
	enum { IS_MMAPPED = 2 };

	if (!block || !glibc_allocates || !(((size_t *)block)[-1] & IS_MMAPPED))
		return NULL;
	return (char *)block + malloc_usable_size(block);
}

static uintptr_t page_of(const void *addr)
{
	return (uintptr_t)addr & -(uintptr_t)getpagesize();
}

TV_EXPORT void *realloc(void *block, size_t size)
{
	uint64_t regions = tv_regions();
	char *end = regions ? mapped_end(block) : NULL;
	void *result = WATCHING_BREAK(regions, REAL(realloc)(block, size));

	if (end && result == block)
		shrunk(regions, mapped_end(result), end);
	else if (end && (result || !size))
		tv_lose(regions, page_of(block), page_up((uintptr_t)end), TV_MOVED);
	return result;
}

static __attribute__((noinline)) void free_watching(uint64_t regions, void *block)
{
	char *end = mapped_end(block);

	if (end)
		tv_lose(regions, page_of(block), page_up((uintptr_t)end), TV_UNMAPPED);
	WATCHING_BREAK(regions, (REAL(free)(block), 0));
}

/* dlsym frees its last error, which is left alone rather than have it call itself for ever. */
static __attribute__((noinline)) void free_early(void *block)
{
	static TV_THREAD volatile bool looking;

	if (looking)
		return;
	looking = true;
	__typeof__(free) *real = REAL(free);
	looking = false;
	real(block);
}

TV_EXPORT void free(void *block)
{
	__typeof__(free) *real = __atomic_load_n(&found_free, __ATOMIC_RELAXED);
	uint64_t regions = tv_regions();

	if (!real)
		free_early(block);
	else if (regions)
		free_watching(regions, block);
	else
		real(block);
}
