/* echo [ADDRESS]: an ordinary socket program. With an address it is the client, and checks the echo. */
#include <arpa/inet.h>
#include <string.h>
#include <unistd.h>

#include "must.h"

enum { SIZE = 3 << 20 };
static char sent[SIZE], got[SIZE];

int main(int argc, char **argv)
{
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_port = htons(7000) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	for (int i = 0; i < SIZE; i++)
		sent[i] = random();
	if (argc == 1) {
		MUST(!bind(fd, (struct sockaddr *)&at, sizeof at) && !listen(fd, 1) && (fd = accept(fd, NULL, NULL)) >= 0);
		MUST(recv(fd, got, SIZE, MSG_WAITALL) == SIZE && write(fd, got, SIZE) == SIZE && read(fd, got, 1) <= 0);
	} else {
		MUST(inet_pton(AF_INET, argv[1], &at.sin_addr) == 1 && !connect(fd, (struct sockaddr *)&at, sizeof at));
		MUST(write(fd, sent, SIZE) == SIZE && recv(fd, got, SIZE, MSG_WAITALL) == SIZE && !memcmp(sent, got, SIZE));
	}
	return close(fd);
}
