/*
 * Reaches the libraries that preloading does not: a copy of rdma-core's libibverbs, opened by its path or under
 * another name, and users of verbs that were opened with RTLD_DEEPBIND.
 *
 * Each library's start-up code calls __gmon_start__, if anyone defines that, after it is relocated and before its
 * constructors run. So dlopen needs no wrapper, and still searches by its real caller's RUNPATH.
 */
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "objects.h"

#if defined(__x86_64__)
enum { CALL = R_X86_64_JUMP_SLOT, GLOBAL = R_X86_64_GLOB_DAT, POINTER = R_X86_64_64 };
#else
enum { CALL = R_AARCH64_JUMP_SLOT, GLOBAL = R_AARCH64_GLOB_DAT, POINTER = R_AARCH64_ABS64 };
#endif

struct search {
	uintptr_t code;
	struct dl_phdr_info program, library;
};

static const Elf64_Phdr *segment_at(const struct dl_phdr_info *in, Elf64_Word type, uintptr_t address)
{
	for (const Elf64_Phdr *s = in->dlpi_phdr; s < in->dlpi_phdr + in->dlpi_phnum; s++)
		if (s->p_type == type && (!address || address - (in->dlpi_addr + s->p_vaddr) < s->p_memsz))
			return s;
	return NULL;
}

/* The program comes first. */
static int find_library(struct dl_phdr_info *info, size_t size, void *argument)
{
	struct search *search = argument;

	(void)size;
	if (!segment_at(info, PT_LOAD, search->code)) {
		if (!search->program.dlpi_phdr)
			search->program = *info;
		return 0;
	}
	search->library = *info;
	return 1;
}

/* Stores a word that the loader has written, and may have made read-only since. */
static void store(const struct dl_phdr_info *library, uintptr_t *word, uintptr_t value)
{
	const Elf64_Phdr *loaded = segment_at(library, PT_LOAD, (uintptr_t)word), *sealed = segment_at(library, PT_GNU_RELRO, 0);
	uintptr_t page_mask = -(uintptr_t)getpagesize(), page = (uintptr_t)word & page_mask;
	uintptr_t start = sealed ? library->dlpi_addr + sealed->p_vaddr : 0, end = sealed ? start + sealed->p_memsz : 0;
	bool read_only = page >= (start & page_mask) && page < (end & page_mask);

	if (!loaded || !(loaded->p_flags & PF_W) || (read_only && mprotect((void *)page, 1, PROT_READ | PROT_WRITE)))
		return;
	*word = value;
	if (read_only)
		mprotect((void *)page, 1, PROT_READ);
}

/*
 * Returns our definition, if it is the one that the program gets. What comes before us was preloaded for a reason.
 * The loader's lock is held, or the program has not begun.
 */
static void *ours(const struct tv_object *self, const char *name)
{
	void *found = tv_exported(self, name);

	for (struct link_map *map = _r_debug.r_map; found && map; map = map->l_next) {
		struct tv_object earlier = tv_read_object(map->l_addr, map->l_ld);
		void *theirs = tv_exported(&earlier, name);

		if (theirs)
			return theirs == found ? found : NULL;
	}
	return NULL;
}

/* Only rdma-core's library has the version for its providers. A shim with the same functions is left alone. */
static bool is_copy(const struct tv_object *o)
{
	for (const Elf64_Verdef *v = o->defined_versions; v; v = v->vd_next ? (const void *)v + v->vd_next : NULL)
		if (tv_after(o->strings + ((const Elf64_Verdaux *)((const void *)v + v->vd_aux))->vda_name, "IBVERBS_PRIVATE"))
			return true;
	return false;
}

static bool uses_verbs(const struct tv_object *o)
{
	for (const Elf64_Verneed *file = o->needed_versions; file; file = file->vn_next ? (const void *)file + file->vn_next : NULL)
		for (const Elf64_Vernaux *v = (const void *)file + file->vn_aux; v; v = v->vna_next ? (const void *)v + v->vna_next : NULL)
			if (tv_after(o->strings + v->vna_name, "IBVERBS_") || tv_after(o->strings + v->vna_name, "RDMACM_"))
				return true;
	return false;
}

/*
 * Gives a copy a table of symbols in which its functions are ours, for dlsym and for all that binds to it later.
 * Its own table may share pages with code, which cannot always be made writable.
 */
static void replace_exports(const struct dl_phdr_info *library, const struct tv_object *o, const struct tv_object *self)
{
	size_t count = tv_count_symbols(o), size = count * sizeof *o->symbols;
	Elf64_Sym *table = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (table == MAP_FAILED)
		return;
	memcpy(table, o->symbols, size);
	for (size_t i = 0; i < count; i++) {
		bool is_function = ELF64_ST_TYPE(table[i].st_info) == STT_FUNC && tv_is_default(o, i);
		void *function = is_function ? ours(self, o->strings + table[i].st_name) : NULL;

		if (function)
			table[i].st_value = (uintptr_t)function - o->base;
	}
	uintptr_t *entry = &o->symbols_entry->d_un.d_ptr;
	store(library, entry, *entry + ((uintptr_t)table - (uintptr_t)o->symbols));
	/* Nobody would free the table, so the library stays. */
	dlopen(library->dlpi_name, RTLD_LAZY | RTLD_NOLOAD);
}

/*
 * Binds what the library takes from libc and libibverbs as the global scope would have. Without RTLD_DEEPBIND that
 * changes nothing. It leaves names with no version, which are the library's dependencies' own; free and realloc, which
 * must match its malloc; and the address that a program has given to a function.
 */
static void rebind(const struct search *search, const struct tv_object *o, struct tv_relocations list, const struct tv_object *self)
{
	for (size_t i = 0; i < list.size / sizeof *list.entries; i++) {
		const Elf64_Rela *r = &list.entries[i];
		size_t index = ELF64_R_SYM(r->r_info), type = ELF64_R_TYPE(r->r_info);

		if ((type != CALL && type != GLOBAL && type != POINTER) || r->r_addend || o->symbols[index].st_shndx != SHN_UNDEF ||
		    o->versions[index] <= VER_NDX_GLOBAL)
			continue;
		const char *name = o->strings + o->symbols[index].st_name;
		uintptr_t *slot = (void *)(o->base + r->r_offset), function = (uintptr_t)ours(self, name);
		if (function && function != *slot && !tv_same(name, "free") && !tv_same(name, "realloc") &&
		    !segment_at(&search->program, PT_LOAD, *slot))
			store(&search->library, slot, function);
	}
}

TV_EXPORT void __gmon_start__(void)
{
	struct search search = { .code = (uintptr_t)__builtin_return_address(0) };

	if (!dl_iterate_phdr(find_library, &search) || !search.program.dlpi_phdr)
		return;
	uintptr_t base = search.library.dlpi_addr;
	Elf64_Dyn *dynamic = (void *)(base + segment_at(&search.library, PT_DYNAMIC, 0)->p_vaddr);
	struct tv_object o = tv_read_object(base, dynamic);
	bool copy = dynamic != _DYNAMIC && is_copy(&o);
	if (!copy && !uses_verbs(&o))
		return;
	struct tv_object self = tv_self();
	int saved = errno;
	if (!copy) {
		rebind(&search, &o, o.data, &self);
		rebind(&search, &o, o.calls, &self);
	} else if (ours(&self, "ibv_get_device_list")) {
		replace_exports(&search.library, &o, &self);
	}
	errno = saved;
}
