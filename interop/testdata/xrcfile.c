/* xrcfile PATH: a domain keeps its file's inode for as long as it lives, and touches none of the file's locks. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "pair.h"

static struct ibv_context *context;

static struct ibv_xrcd *new_domain(int fd)
{
	return ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){ IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, O_CREAT | O_EXCL });
}

static int has_gone(int watcher)
{
	char events[256];

	return read(watcher, events, sizeof events) > 0;
}

static void locks(const char *path)
{
	int fd = open(path, O_CREAT | O_RDWR, 0600), other = open(path, O_RDWR);
	struct flock whole = { .l_type = F_WRLCK };
	struct ibv_xrcd *domain = new_domain(fd);

	MUST(domain && !new_domain(other) && !flock(fd, LOCK_EX) && !close(fd) && !flock(other, LOCK_EX | LOCK_NB));
	MUST(!fcntl(other, F_SETLK, &whole) && !ibv_close_xrcd(domain));
	MUST(!fcntl(other, F_OFD_GETLK, &whole) && whole.l_type == F_WRLCK && !close(other) && !unlink(path));
}

int main(int argc, char **argv)
{
	struct ibv_xrcd *domains[2];
	int watchers[2];

	MUST(argc == 2 && (context = ibv_open_device(ibv_get_device_list(NULL)[0])));
	locks(argv[1]);
	for (int i = 0; i < 2; i++) {
		int fd = open(argv[1], O_CREAT | O_RDWR, 0600);

		MUST(inotify_add_watch(watchers[i] = inotify_init1(IN_NONBLOCK), argv[1], IN_DELETE_SELF) >= 0);
		MUST((domains[i] = new_domain(fd)) && !close(fd) && !unlink(argv[1]) && !has_gone(watchers[i]));
	}
	MUST(!ibv_close_xrcd(domains[0]) && has_gone(watchers[0]));
	MUST(!ibv_close_device(context) && has_gone(watchers[1]));
}
