/* What rdma-core's other libraries, librdmacm above all, need from libibverbs. */
#include <fcntl.h>
#include <infiniband/sa.h>
#include <limits.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "front.h"

TV_EXPORT bool verbs_allow_disassociate_destroy;

TV_EXPORT const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

/* Reads a file of one line into text, without the line's end. Returns its length or -1. */
TV_EXPORT int ibv_read_sysfs_file(const char *dir, const char *file, char *text, size_t size)
{
	char path[PATH_MAX];

	if (snprintf(path, sizeof path, "%s/%s", dir, file) >= (int)sizeof path) {
		errno = ENAMETOOLONG;
		return -1;
	}
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -1;
	ssize_t length = read(fd, text, size);
	close(fd);
	if (length > 0 && text[length - 1] == '\n')
		length--;
	if (length < 0 || (size_t)length == size)
		return -1;
	text[length] = '\0';
	return length;
}

#define COPY(field) to->field = from->field

TV_EXPORT void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from)
{
	memcpy(&to->grh.dgid, from->grh.dgid, sizeof to->grh.dgid);
	COPY(grh.flow_label), COPY(grh.sgid_index), COPY(grh.hop_limit), COPY(grh.traffic_class);
	COPY(dlid), COPY(sl), COPY(src_path_bits), COPY(static_rate), COPY(is_global), COPY(port_num);
}

TV_EXPORT void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from)
{
	/* qp_state is left alone: the caller set it, to say which transition it asked about. */
	COPY(cur_qp_state), COPY(path_mtu), COPY(path_mig_state), COPY(qkey), COPY(rq_psn), COPY(sq_psn);
	COPY(dest_qp_num), COPY(qp_access_flags), COPY(pkey_index), COPY(alt_pkey_index);
	COPY(en_sqd_async_notify), COPY(sq_draining), COPY(max_rd_atomic), COPY(max_dest_rd_atomic);
	COPY(min_rnr_timer), COPY(port_num), COPY(timeout), COPY(retry_cnt), COPY(rnr_retry);
	COPY(alt_port_num), COPY(alt_timeout);
	to->cap = (struct ibv_qp_cap){ from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge,
				       from->max_inline_data };
	ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
	ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
}

#define COPY_PATH() \
	memcpy(&to->dgid, &from->dgid, sizeof to->dgid), memcpy(&to->sgid, &from->sgid, sizeof to->sgid), \
	COPY(dlid), COPY(slid), COPY(raw_traffic), COPY(flow_label), COPY(hop_limit), COPY(traffic_class), \
	COPY(reversible), COPY(numb_path), COPY(pkey), COPY(sl), COPY(mtu_selector), COPY(mtu), \
	COPY(rate_selector), COPY(rate), COPY(packet_life_time_selector), COPY(packet_life_time), COPY(preference)

TV_EXPORT void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, struct ib_user_path_rec *from)
{
	COPY_PATH();
}

TV_EXPORT void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, struct ibv_sa_path_rec *from)
{
	COPY_PATH();
}
