/* Finds symbols where dlsym cannot be asked, or does not know. */
#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "objects.h"

struct tv_object tv_read_object(uintptr_t base, Elf64_Dyn *dynamic)
{
	struct tv_object o = { .base = base };
	uintptr_t shift = 0;
	const Elf64_Dyn *soname = NULL;

	/* The loader makes addresses of most entries, unless the section is read-only. A vDSO's may be negative. */
	for (Elf64_Dyn *entry = dynamic; entry && entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == DT_STRTAB && (intptr_t)entry->d_un.d_ptr < (intptr_t)base)
			shift = base;
	for (Elf64_Dyn *entry = dynamic; entry && entry->d_tag != DT_NULL; entry++) {
		const void *to = (void *)(shift + entry->d_un.d_ptr), *from_base = (void *)(base + entry->d_un.d_ptr);

		switch (entry->d_tag) {
		case DT_STRTAB: o.strings = to; break;
		case DT_SONAME: soname = entry; break;
		case DT_SYMTAB: o.symbols = to, o.symbols_entry = entry; break;
		case DT_HASH: o.hash = to; break;
		case DT_GNU_HASH: o.gnu_hash = to; break;
		case DT_VERSYM: o.versions = to; break;
		case DT_VERDEF: o.defined_versions = from_base; break;
		case DT_VERNEED: o.needed_versions = from_base; break;
		case DT_RELA: o.data.entries = to; break;
		case DT_RELASZ: o.data.size = entry->d_un.d_val; break;
		case DT_JMPREL: o.calls.entries = to; break;
		case DT_PLTRELSZ: o.calls.size = entry->d_un.d_val; break;
		}
	}
	o.soname = soname ? o.strings + soname->d_un.d_val : NULL;
	return o;
}

/* A bucket has the index of its first symbol, or 0. Each symbol has its hash, whose low bit marks a bucket's last. */
struct gnu_table {
	uint32_t size, first;
	const uint32_t *buckets, *hashes;
};

static struct gnu_table gnu_table(const uint32_t *words)
{
	const uint32_t *buckets = words + 4 + 2 * words[2]; /* after a Bloom filter */

	return (struct gnu_table){ words[0], words[1], buckets, buckets + words[0] };
}

size_t tv_count_symbols(const struct tv_object *o)
{
	if (!o->gnu_hash)
		return o->hash ? o->hash[1] : 0;
	struct gnu_table table = gnu_table(o->gnu_hash);
	uint32_t last = 0;
	for (uint32_t i = 0; i < table.size; i++)
		last = table.buckets[i] > last ? table.buckets[i] : last;
	while (last && !(table.hashes[last - table.first] & 1))
		last++;
	return last ? last + 1 : table.first;
}

bool tv_is_default(const struct tv_object *o, size_t index)
{
	enum { HIDDEN = 0x8000 };
	const Elf64_Sym *symbol = &o->symbols[index];

	return symbol->st_shndx != SHN_UNDEF && symbol->st_shndx != SHN_ABS && ELF64_ST_BIND(symbol->st_info) != STB_LOCAL &&
	       !(o->versions && o->versions[index] & HIDDEN);
}

static bool is_named(const struct tv_object *o, size_t index, const char *name)
{
	return tv_same(o->strings + o->symbols[index].st_name, name) && tv_is_default(o, index);
}

static const Elf64_Sym *find(const struct tv_object *o, const char *name)
{
	uint32_t hash = 5381;

	if (!o->gnu_hash) {
		for (size_t i = 0; i < tv_count_symbols(o); i++)
			if (is_named(o, i, name))
				return &o->symbols[i];
		return NULL;
	}
	for (const char *c = name; *c; c++)
		hash = hash * 33 + (unsigned char)*c;
	struct gnu_table table = gnu_table(o->gnu_hash);
	for (uint32_t i = table.size ? table.buckets[hash % table.size] : 0; i; i = table.hashes[i - table.first] & 1 ? 0 : i + 1)
		if ((table.hashes[i - table.first] | 1) == (hash | 1) && is_named(o, i, name))
			return &o->symbols[i];
	return NULL;
}

void *tv_exported(const struct tv_object *o, const char *name)
{
	const Elf64_Sym *symbol = find(o, name);
	void *found = symbol ? (void *)(o->base + symbol->st_value) : NULL;

	return found && ELF64_ST_TYPE(symbol->st_info) == STT_GNU_IFUNC ? ((void *(*)(unsigned long))found)(getauxval(AT_HWCAP)) : found;
}

/*
 * As far as libc this does without dlsym, since allocators call us with their locks held, and before glibc 2.34 a
 * thread's first dlsym allocates. Those objects came with the program and never go, so the list needs no lock.
 */
static void *find_next(const char *name)
{
	bool behind_us = false;

	for (struct link_map *map = _r_debug.r_map; map; map = map->l_next) {
		struct tv_object o = tv_read_object(map->l_addr, map->l_ld);
		void *found = behind_us ? tv_exported(&o, name) : NULL;

		if (found)
			return found;
		if (tv_same(o.soname, "libc.so.6"))
			break;
		behind_us |= map->l_ld == _DYNAMIC;
	}
	/* When a program links or opens us rather than preloads us, libc may come first. */
	void *found = dlsym(RTLD_NEXT, name) ?: behind_us ? NULL : dlsym(RTLD_DEFAULT, name);
	struct tv_object self = tv_self();
	if (!found)
		dlerror();
	return found == tv_exported(&self, name) ? NULL : found;
}

void *tv_real(void **cache, const char *name)
{
	void *found = __atomic_load_n(cache, __ATOMIC_RELAXED);

	if (!found)
		__atomic_store_n(cache, found = find_next(name), __ATOMIC_RELAXED);
	return found;
}

static void *find_in_file(const char *file, uintptr_t base, const char *name)
{
	const Elf64_Ehdr *header = (const void *)file;
	const Elf64_Shdr *sections = (const void *)(file + header->e_shoff);

	for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++)
		for (size_t i = 0; table->sh_type == SHT_SYMTAB && i < table->sh_size / sizeof(Elf64_Sym); i++) {
			const Elf64_Sym *symbol = (const Elf64_Sym *)(file + table->sh_offset) + i;

			if (tv_same(file + sections[table->sh_link].sh_offset + symbol->st_name, name))
				return (void *)(base + symbol->st_value);
		}
	return NULL;
}

void *tv_unexported(const char *library, const char *name)
{
	enum { HEAD = 1024 }; /* has the build's id, which tells a file that an upgrade has replaced */
	struct link_map *map = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
	int fd = map ? open(map->l_name, O_RDONLY | O_CLOEXEC) : -1;
	Dl_info loaded;
	void *found = NULL;

	if (fd < 0)
		return NULL;
	off_t size = lseek(fd, 0, SEEK_END);
	char *file = size < HEAD ? MAP_FAILED : mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
	close(fd);
	if (file == MAP_FAILED)
		return NULL;
	if (dladdr(map->l_ld, &loaded) && !memcmp(file, loaded.dli_fbase, HEAD))
		found = find_in_file(file, map->l_addr, name);
	munmap(file, size);
	return found;
}
