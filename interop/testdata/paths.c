/* Reaches the device's sysfs folder by each kind of call that libc has. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "must.h"

#define DEVICE "/sys/class/infiniband/tcpverbs0"

static int is_lid(const char *path, const struct stat *info, int type, struct FTW *where)
{
	(void)info, (void)type;
	return !strcmp(path, DEVICE "/ports/1/lid") && !strcmp(path + where->base, "lid");
}

int main(int argc, char **argv)
{
	int unknown_flags = argc - 1, class = open("/sys/class", O_RDONLY); /* which takes the fortified calls */
	char real[PATH_MAX];
	struct statx info;
	struct dirent **names;
	glob_t found;

	(void)argv;
	MUST(open(DEVICE "/hca_type", unknown_flags) >= 0 && openat(AT_FDCWD, DEVICE "/hw_rev", unknown_flags) >= 0);
	MUST(openat(class, "infiniband/tcpverbs0/ports/1/sm_lid", O_RDONLY) >= 0);
	MUST(fopen("/sys//class/./infiniband/tcpverbs0/node_guid", "r"));
	MUST(!access(DEVICE, R_OK) && !statx(AT_FDCWD, DEVICE, 0, STATX_TYPE, &info) && S_ISDIR(info.stx_mode));
	MUST(scandir(DEVICE "/ports", &names, NULL, alphasort) == 3);
	MUST(realpath(DEVICE "/ports/1", real) && !access(real, R_OK));
	MUST(!glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found) && !strcmp(found.gl_pathv[0], DEVICE "/ports/1/state"));
	MUST(nftw(DEVICE "/ports", is_lid, 8, FTW_PHYS) == 1);
	FTS *walk = fts_open((char *[]){ DEVICE "/ports/1/", NULL }, FTS_PHYSICAL, NULL);
	MUST(walk && fts_read(walk)->fts_info == FTS_D);
	/* 3FS finds a port's interface so. */
	MUST(!statx(AT_FDCWD, DEVICE "/ports/1/net/eth0", 0, STATX_TYPE, &info) && S_ISDIR(info.stx_mode));
	MUST(scandir(DEVICE "/ports/1/net", &names, NULL, alphasort) == 3 && !access(DEVICE "/device/net/eth0", R_OK));
	MUST(access(DEVICE "/absent", R_OK) && errno == ENOENT);
}
