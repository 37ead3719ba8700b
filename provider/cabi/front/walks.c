/* libc's calls that find paths for themselves, or give them back. */
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "paths.h"

static char *show(char *path)
{
	const char *shown = path ? tv_shown_path(path) : path;

	return shown == path ? path : memmove(path, shown, strlen(shown) + 1);
}

#define WRAP_SHOWN(name, parameters, arguments) \
	TV_EXPORT char *tv_##name parameters __asm__(#name); \
	char *tv_##name parameters \
	{ \
		static void *found; \
		char room[TV_PATH_ROOM] __attribute__((unused)); \
		return show(((char *(*)parameters)tv_real(&found, #name))arguments); \
	}

WRAP_SHOWN(realpath, (const char *path, char *out), (tv_redirect(AT_FDCWD, path, room), out))
WRAP_SHOWN(__realpath_chk, (const char *path, char *out, size_t size), (tv_redirect(AT_FDCWD, path, room), out, size))
WRAP_SHOWN(canonicalize_file_name, (const char *path), (tv_redirect(AT_FDCWD, path, room)))

/* Our own calls of these are to the wrappers. */
#define WRAP_GLOB(name) \
	TV_EXPORT int tv_##name(const char *, int, void *, glob_t *) __asm__(#name); \
	int tv_##name(const char *pattern, int flags, void *on_error, glob_t *out) \
	{ \
		static void *found; \
		if (pattern && out && !(flags & GLOB_ALTDIRFUNC) && strstr(pattern, "infiniband")) { \
			out->gl_opendir = (void *)opendir, out->gl_readdir = (void *)readdir, out->gl_closedir = (void *)closedir; \
			out->gl_stat = (void *)stat, out->gl_lstat = (void *)lstat; \
			flags |= GLOB_ALTDIRFUNC; \
		} \
		return ((__typeof__(tv_##name) *)tv_real(&found, #name))(pattern, flags, on_error, out); \
	}

WRAP_GLOB(glob)
WRAP_GLOB(glob64)

typedef int visitor(const char *path, const struct stat *status, int kind, struct FTW *place);
static TV_THREAD visitor *programs_visitor;

/* ftw's visitor takes no place, and ignores the one that it is given. */
static int visit(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	const char *shown = tv_shown_path(path);
	struct FTW moved = { place->base - (shown - path), place->level };

	return programs_visitor(shown, status, kind, &moved);
}

static int walk(const char *path, visitor *theirs, int descriptors, int flags)
{
	visitor *outer = programs_visitor;

	programs_visitor = theirs;
	int rc = TV_REAL(nftw)(path, visit, descriptors, flags);
	programs_visitor = outer;
	return rc;
}

#define WRAP_WALK(name, parameters, arguments, flags) \
	TV_EXPORT int tv_##name parameters __asm__(#name); \
	int tv_##name parameters \
	{ \
		static void *found; \
		char room[TV_PATH_ROOM]; \
		const char *real = tv_redirect(AT_FDCWD, path, room); \
		return real != path ? walk(real, theirs, descriptors, flags) : ((int(*) parameters)tv_real(&found, #name))arguments; \
	}

WRAP_WALK(nftw, (const char *path, visitor *theirs, int descriptors, int flags), (path, theirs, descriptors, flags), flags)
WRAP_WALK(nftw64, (const char *path, visitor *theirs, int descriptors, int flags), (path, theirs, descriptors, flags), flags)
WRAP_WALK(ftw, (const char *path, visitor *theirs, int descriptors), (path, theirs, descriptors), 0)
WRAP_WALK(ftw64, (const char *path, visitor *theirs, int descriptors), (path, theirs, descriptors), 0)

/* fts copies the names, and then shows them as they were redirected. */
#define WRAP_FTS(name) \
	TV_EXPORT void *tv_##name(const char **, int, void *) __asm__(#name); \
	void *tv_##name(const char **paths, int options, void *order) \
	{ \
		static void *found; \
		char room[TV_PATH_ROOM]; \
		const char *one[2] = { paths && paths[0] && !paths[1] ? tv_redirect(AT_FDCWD, paths[0], room) : NULL }; \
		return ((__typeof__(tv_##name) *)tv_real(&found, #name))(one[0] == room ? one : paths, options, order); \
	}

WRAP_FTS(fts_open)
WRAP_FTS(fts64_open)
