/* hardened COMMAND...: runs it as a hardened systemd unit would. CALLS and FAMILIES list, with ALLOW, all that it may use. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "must.h"

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define VERDICT(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define ALLOW(value) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), VERDICT(SECCOMP_RET_ALLOW),
#define INSTALL(filter) prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof filter / sizeof *filter, filter })

int main(int argc, char **argv)
{
	enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 }; /* MemoryDenyWriteExecute, from Linux 6.3 */
	struct sock_filter calls[] = {
		LOAD(nr),
#include CALLS
		VERDICT(SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_filter families[] = {
		LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 1, 0), VERDICT(SECCOMP_RET_ALLOW),
		LOAD(args[0]), FAMILIES VERDICT(SECCOMP_RET_ERRNO | EAFNOSUPPORT),
	};

	MUST(argc > 1 && (!prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) || errno == EINVAL));
	MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !INSTALL(families) && !INSTALL(calls));
	MUST(execvp(argv[1], argv + 1) >= 0);
}
