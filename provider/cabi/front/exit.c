/* Sends held acknowledgements before the program exits or execs, so that the peer's last request succeeds. */
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "mailbox.h"

__attribute__((destructor)) static void flush(void)
{
	tv_flush(true);
}

#define EXECS(X) \
	X(execve, (const char *path, char *const argv[], char *const envp[]), (path, argv, envp)) \
	X(execv, (const char *path, char *const argv[]), (path, argv)) \
	X(execvp, (const char *file, char *const argv[]), (file, argv)) \
	X(execvpe, (const char *file, char *const argv[], char *const envp[]), (file, argv, envp)) \
	X(fexecve, (int fd, char *const argv[], char *const envp[]), (fd, argv, envp))

#define WRAP_EXEC(name, parameters, arguments) \
	static void *found_##name; \
	TV_EXPORT int name parameters \
	{ \
		tv_flush(false); \
		return ((__typeof__(name) *)tv_real(&found_##name, #name))arguments; \
	}
EXECS(WRAP_EXEC)

static void *found_execveat; /* from glibc 2.34 */

TV_EXPORT int execveat(int at, const char *path, char *const argv[], char *const envp[], int flags)
{
	__typeof__(execveat) *real = found_execveat;

	tv_flush(false);
	return real ? real(at, path, argv, envp, flags) : syscall(SYS_execveat, at, path, argv, envp, flags);
}

/* Runs a call that has `argv`, the arguments from `first` up to NULL, and `rest` after them. */
#define WITH_LIST(first, call) \
	({ \
		va_list rest; \
		size_t count = 1; \
		va_start(rest, first); \
		for (const char *word = first; word; word = va_arg(rest, const char *)) \
			count++; \
		va_end(rest); \
		char *argv[count]; \
		argv[0] = (char *)first; \
		va_start(rest, first); \
		for (size_t i = 1; i < count; i++) \
			argv[i] = va_arg(rest, char *); \
		int rc = call; \
		va_end(rest); \
		rc; \
	})

TV_EXPORT int execl(const char *path, const char *first, ...)
{
	return WITH_LIST(first, execv(path, argv));
}

TV_EXPORT int execlp(const char *file, const char *first, ...)
{
	return WITH_LIST(first, execvp(file, argv));
}

TV_EXPORT int execle(const char *path, const char *first, ...)
{
	return WITH_LIST(first, execve(path, argv, va_arg(rest, char **)));
}

static __typeof__(_exit) *real_exit;

/* libc's calls are looked up early, because dlsym is not safe where they are. */
__attribute__((constructor)) static void prepare(void)
{
#define FIND(name, parameters, arguments) tv_real(&found_##name, #name);
	EXECS(FIND)
	tv_real(&found_execveat, "execveat");
	real_exit = TV_REAL(_exit);
	at_quick_exit(flush);
}

TV_EXPORT void _exit(int status)
{
	flush();
	if (real_exit)
		real_exit(status);
	for (;;)
		syscall(SYS_exit_group, status);
}

TV_EXPORT void _Exit(int status)
{
	_exit(status);
}
