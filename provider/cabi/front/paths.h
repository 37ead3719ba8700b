/* Shows the devices in /sys and /dev, by turning their paths into others in libc's calls. */
#ifndef TV_PATHS_H
#define TV_PATHS_H

#include "front.h"

#define TV_CM_PATH "/dev/infiniband/rdma_cm"

enum { TV_PATH_ROOM = 512 };

/* Returns the path to use in place of one that starts at a folder's descriptor. It may be in room. */
const char *tv_redirect(int at, const char *path, char room[static TV_PATH_ROOM]);

/* Returns the part of a path that the program is to see: all of it, unless it was redirected. */
const char *tv_shown_path(const char *path);

#endif
