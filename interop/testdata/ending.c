/* ending WAY: a receiver that has learnt to hold acknowledgements for its replies ends in that way, with none sent. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

enum { ROUNDS = 300, STATUS = 7 };

static void end(const char *way)
{
	char *argv[] = { "sh", "-c", "exit $STATUS", NULL }, *envp[] = { "STATUS=7", NULL };

#define WAY(name, ...) if (!strcmp(way, #name)) name(__VA_ARGS__)
	WAY(quick_exit, STATUS);
	WAY(execl, "/bin/sh", argv[0], argv[1], argv[2], NULL);
	WAY(execlp, "sh", argv[0], argv[1], argv[2], NULL);
	WAY(execv, "/bin/sh", argv);
	WAY(execvp, "sh", argv);
	unsetenv("STATUS");
	WAY(execle, "/bin/sh", argv[0], argv[1], argv[2], NULL, envp);
	WAY(execve, "/bin/sh", argv, envp);
	WAY(execvpe, "sh", argv, envp);
	WAY(fexecve, open("/bin/sh", O_RDONLY), argv, envp);
	WAY(execveat, AT_FDCWD, "/bin/sh", argv, envp, 0);
}

int main(int argc, char **argv)
{
	int line[2], status;

	MUST(argc == 2 && !socketpair(AF_UNIX, SOCK_STREAM, 0, line) && !setenv("STATUS", "7", 1));
	pid_t receiver = fork();
	struct pair p = open_pair(8);
	struct address address = address_of(&p, 0);

	MUST(write(line[!receiver], &address, sizeof address) > 0 && read(line[!receiver], &address, sizeof address) > 0);
	aim(p.qp[0], address);
	for (int i = 0; i <= ROUNDS; i++)
		post_receive(p.qp[0]);
	for (int i = 0; i < ROUNDS; i++) {
		if (receiver)
			MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
		for (struct ibv_wc wc = { 0 }; wc.opcode != IBV_WC_RECV;)
			MUST(!(wc = next(p.cq)).status);
		if (!receiver)
			MUST(!post(&p, IBV_WR_SEND, 0, 0, 0));
		if (!receiver && i == 1) /* a failed exec changes nothing */
			MUST(execl("/absent", "absent", NULL) && errno == ENOENT);
	}
	if (!receiver) {
		while (next(p.cq).opcode != IBV_WC_RECV)
			;
		end(argv[1]);
		return 1;
	}
	MUST(!post(&p, IBV_WR_SEND, 0, 0, 0) && !next(p.cq).status);
	MUST(wait(&status) > 0 && WEXITSTATUS(status) == STATUS);
	return 0;
}
