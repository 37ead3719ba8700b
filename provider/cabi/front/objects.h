/* Reads the dynamic loader's tables of the program and its libraries. */
#ifndef TV_OBJECTS_H
#define TV_OBJECTS_H

#include <link.h>

#include "front.h"

/* What a dynamic section leads to. Any pointer may be NULL. */
struct tv_object {
	uintptr_t base;
	const char *strings, *soname;
	const Elf64_Sym *symbols;
	Elf64_Dyn *symbols_entry;
	const uint32_t *hash, *gnu_hash;
	const Elf64_Versym *versions;
	const Elf64_Verdef *defined_versions;
	const Elf64_Verneed *needed_versions;
	struct tv_relocations {
		const Elf64_Rela *entries;
		size_t size;
	} data, calls;
};

struct tv_object tv_read_object(uintptr_t base, Elf64_Dyn *dynamic);

static inline struct tv_object tv_self(void)
{
	extern const char __ehdr_start[] __attribute__((visibility("hidden")));

	return tv_read_object((uintptr_t)__ehdr_start, _DYNAMIC);
}

size_t tv_count_symbols(const struct tv_object *object);

/* Whether the symbol with this index is a definition that dlsym would give. */
bool tv_is_default(const struct tv_object *object, size_t index);

/* Returns what the object itself exports under a name, or NULL. */
void *tv_exported(const struct tv_object *object, const char *name);

/* Returns what a loaded library has under a name that only its file lists, or NULL. */
void *tv_unexported(const char *library, const char *name);

/* The string functions of libc may be a sanitizer's, which is not ready when it first calls us. */
static inline const char *tv_after(const char *text, const char *prefix)
{
	while (*prefix && *text == *prefix)
		text++, prefix++;
	return *prefix ? NULL : text;
}

static inline bool tv_same(const char *text, const char *other)
{
	return text && (text = tv_after(text, other)) && !*text;
}

#endif
