/*
 * Tells the engine of calls that may take registered pages from their addresses. A card would keep
 * the pages pinned; we would otherwise write to whatever is mapped there next. qp/mem works out what
 * a call took. This file only keeps from it the calls that cannot matter.
 */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "mailbox.h"
#include "signals.h"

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

static bool touches(uintptr_t start, uintptr_t length)
{
	return tv_may_be_registered(start, start + length);
}

static bool may_take(struct tv_loss *loss)
{
	enum { DONTNEED_LOCKED = 24, GUARD_INSTALL = 102 };
	uintptr_t *a = loss->args;
	int third = a[2];

	switch (loss->number) {
	case SYS_mmap:
		return a[3] & MAP_FIXED && touches(a[0], a[1]);
	case SYS_mremap:
		return touches(a[0], a[1]) || (a[3] & MREMAP_FIXED && touches(a[4], a[2]));
	case SYS_madvise:
		return (third == MADV_DONTNEED || third == MADV_REMOVE || third == DONTNEED_LOCKED || third == GUARD_INSTALL) && touches(a[0], a[1]);
	case SYS_shmat:
		return third & SHM_REMAP;
	case SYS_shmdt:
		return true;
	case SYS_brk:
		return a[0] && tv_may_be_registered(a[0], a[1] = syscall(SYS_brk, 0));
	}
	return touches(a[0], a[1]);
}

/* Whether the call has put memory where a region may still expect pages that were unmapped out of our sight. */
static bool may_have_replaced(const struct tv_loss *loss)
{
	if (loss->number == SYS_mmap || loss->number == SYS_mremap)
		return touches(loss->result, loss->args[loss->number == SYS_mmap ? 1 : 2]);
	return loss->number == SYS_shmat;
}

/* The engine awaits this thread's call, which an allocator or a cache behind us may make again through syscall. */
static TV_THREAD bool awaited;

/* Returns the signals that it has blocked, so that no handler keeps the engine waiting. */
uint64_t tv_before_mapping(struct tv_loss *loss)
{
	if (!(loss->serial = awaited ? 0 : tv_regions()) || !may_take(loss))
		return 0;
	tv_signals blocked = TV_PATIENT & ~tv_mask(SIG_BLOCK, TV_PATIENT);
	tv_tell(loss);
	awaited = loss->handle;
	return blocked;
}

void tv_after_mapping(struct tv_loss *loss, long value, uint64_t blocked)
{
	loss->result = value == -1 ? -errno : value;
	__atomic_store_n(&loss->returned, 1, __ATOMIC_RELEASE);
	if (loss->handle || (loss->serial && value != -1 && may_have_replaced(loss))) {
		awaited = false;
		tv_tell(loss);
	}
	if (blocked)
		tv_mask(SIG_UNBLOCK, blocked);
}

TV_EXPORT int munmap(void *addr, size_t length)
{
	return TV_MAPPING(REAL(munmap)(addr, length), SYS_munmap, (uintptr_t)addr, length);
}

TV_EXPORT void *mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	return TV_MAPPING(REAL(mmap)(addr, length, protection, flags, fd, offset), SYS_mmap, (uintptr_t)addr, length, protection, flags);
}

TV_EXPORT void *mmap64(void *addr, size_t length, int protection, int flags, int fd, off64_t offset)
{
	return mmap(addr, length, protection, flags, fd, offset);
}

TV_EXPORT void *mremap(void *addr, size_t length, size_t new_length, int flags, ...)
{
	va_list rest;

	va_start(rest, flags);
	void *to = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void *) : NULL;
	va_end(rest);
	return TV_MAPPING(REAL(mremap)(addr, length, new_length, flags, to), SYS_mremap, (uintptr_t)addr, length, new_length, flags, (uintptr_t)to);
}

TV_EXPORT int madvise(void *addr, size_t length, int advice)
{
	return TV_MAPPING(REAL(madvise)(addr, length, advice), SYS_madvise, (uintptr_t)addr, length, advice);
}

TV_EXPORT void *shmat(int id, const void *addr, int flags)
{
	return TV_MAPPING(REAL(shmat)(id, addr, flags), SYS_shmat, id, (uintptr_t)addr, flags);
}

TV_EXPORT int shmdt(const void *addr)
{
	return TV_MAPPING(REAL(shmdt)(addr), SYS_shmdt, (uintptr_t)addr);
}

TV_EXPORT int brk(void *end)
{
	return TV_MAPPING(REAL(brk)(end), SYS_brk, (uintptr_t)end);
}

static uintptr_t program_break(void)
{
	return (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED);
}

TV_EXPORT void *sbrk(intptr_t change)
{
	return TV_MAPPING(REAL(sbrk)(change), SYS_brk, change < 0 ? program_break() + change : 0);
}

/*
 * glibc's malloc unmaps by calls that cannot be wrapped. A large block has a mapping of its own, which a
 * bit in the word before it tells. Other allocators use the calls above. Returns the block's end, or 0.
 */
__attribute__((noinline, no_sanitize_address)) static uintptr_t mapped_end(void *block)
{
	enum { IS_MMAPPED = 2 };

	if (!block || !glibc_allocates || !(((size_t *)block)[-1] & IS_MMAPPED))
		return 0;
	return (uintptr_t)block + malloc_usable_size(block);
}

static uintptr_t page_of(uintptr_t addr)
{
	return addr & -(uintptr_t)getpagesize();
}

/* Tells of pages that have gone, or surely will. */
static void unmapped(uint64_t regions, uintptr_t start, uintptr_t end)
{
	if (regions && tv_may_be_registered(start, end))
		tv_tell(&(struct tv_loss){ .serial = regions, .number = SYS_munmap, .args = { start, end - start }, .returned = 1 });
}

/* Tells of the pages that the heap has given back since it ended at old_break. */
static void trimmed(uint64_t regions, uintptr_t old_break)
{
	uintptr_t end = program_break();

	if (end < old_break)
		unmapped(regions, page_of(end + getpagesize() - 1), old_break);
}

TV_EXPORT void *realloc(void *block, size_t size)
{
	uint64_t regions = tv_regions();
	uintptr_t old_break = program_break(), end = regions ? mapped_end(block) : 0, start = end ? page_of((uintptr_t)block) : 0;
	void *result = REAL(realloc)(block, size);
	uintptr_t new_end = end ? mapped_end(result) : 0;

	trimmed(regions, old_break);
	if (!end || (!result && size) || !tv_may_be_registered(start, end))
		return result;
	if (new_end) {
		uintptr_t to = page_of((uintptr_t)result);

		tv_tell(&(struct tv_loss){ .serial = regions, .number = SYS_mremap, .args = { start, end - start, new_end - to }, .result = to, .returned = 1 });
	} else {
		unmapped(regions, start, end);
	}
	return result;
}

static __attribute__((noinline)) void free_watching(uint64_t regions, void *block)
{
	uintptr_t old_break = program_break(), end = mapped_end(block);

	if (end)
		unmapped(regions, page_of((uintptr_t)block), end);
	else if (tv_checking && block && glibc_allocates && touches((uintptr_t)block, malloc_usable_size(block)))
		memset(block, 0xDD, malloc_usable_size(block)); /* so that a request which still uses it is seen to */
	REAL(free)(block);
	trimmed(regions, old_break);
}

TV_EXPORT void free(void *block)
{
	uint64_t regions = tv_regions();

	if (regions)
		free_watching(regions, block);
	else
		REAL(free)(block);
}
