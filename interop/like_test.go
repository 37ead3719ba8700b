package interop

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// connectX has mlx5_0, whose port is down, and mlx5_2.
func connectX(t *testing.T) string {
	return filepath.Join(testenv.Root(t), "internal/like/testdata/connectx.txt")
}

func TestADeviceShowsItsCard(t *testing.T) {
	testenv.Need(t, "ibv_devinfo")
	h := oneHost(t)
	for _, how := range []string{
		`cd "${CARD%/*}"; $TV run --like connectx.txt -- sh -c "cd /; $SHOW"`,
		`cd "${CARD%/*}"; eval "$($TV env --like connectx.txt)"; cd /; sh -c "$SHOW"`,
		`$TV run --like <(cat "$CARD") -- sh -c "$SHOW"`,
		`$TV run --strict --like /dev/stdin -- sh -c "$SHOW" < "$CARD"`,
	} {
		const show = "ibv_devinfo -v; ibv_devices; cd /sys/class/infiniband/mlx5_2/ports/1; grep . gid_attrs/types/[2-4] gids/254"
		out := h.Run("env", "CARD="+connectX(t), "TV="+testenv.Built(t, "bin/tcpverbs"), "SHOW="+show, "bash", "-c", how)
		flat := strings.Join(strings.Fields(out), " ")
		assert.Regexp(t, `hca_id: mlx5_0 .* PORT_DOWN .* active_mtu: 1024 .* hca_id: mlx5_2 .* vendor_id: 0x27476 .* max_qp: 16381 max_qp_wr: 32768 .* max_sge: 30 `+
			`.* max_srq_wr: 32767 .* num_comp_vectors: 63 .* PORT_ACTIVE .* active_mtu: 4096 .* max_msg_sz: 0x40000000 .* gid_tbl_len: 255 `+
			`.* GID\[ 0\]: fe80:\S+ RoCE v1 GID\[ 1\]: fe80:\S+ RoCE v2 GID\[ 2\]: [0:]+ffff:0a4d:0001, RoCE v1 GID\[ 3\]: ::ffff:10.77.0.1, RoCE v2 GID\[ 6\]`+
			`.* gid_attrs/types/2:IB/RoCE v1 gid_attrs/types/3:RoCE v2 gids/254:0000`, flat, how)
		assert.Equal(t, 1, strings.Count(out, "tcpverbs: "), how)
		assert.Contains(t, out, "tcpverbs: mlx5_0, mlx5_2: cannot match the card, and has max_qp 16381, not 131072;", how)
	}
	p := command(t, h, "tcpverbs", "run", "--like", write(t, "card", "hca_id: a\nmax_sge: many\n"), "--", "true")
	assert.NotZero(t, p.Wait())
	assert.Contains(t, p.Output(), `card: line 2: max_sge is "many"`)
}

func TestEveryGIDOfACardConnects(t *testing.T) {
	for name, c := range map[string]struct {
		ipv6       bool
		ipv4, addr string // the interface that has that, and the device's
	}{"IPv4": {}, "IPv6": {true, "eth1", "eth0"}, "both": {true, "eth0", ""}} {
		t.Run(name, func(t *testing.T) {
			hosts := testenv.NewNetwork(t, 2, testenv.Options{IPv6: c.ipv6, Links: 2}).Hosts
			for i, h := range hosts {
				if c.ipv6 { // the pingpongs meet on IPv4
					h.RunInput(fmt.Sprintf("addr add 10.77.0.%d/24 dev %s\nroute add default dev %[2]s\n", i+1, c.ipv4), "ip", "-batch", "-")
					testenv.Eventually(t, "a link-local address", func() bool {
						return h.Run("ip", "-6", "addr", "show", "dev", "eth0", "scope", "link", "-tentative") != ""
					})
				}
			}
			for _, wire := range []string{"tcp", "roce"} {
				env := []string{"TCPVERBS_LIKE=" + connectX(t), "TCPVERBS_WIRE=" + wire, "TCPVERBS_ADDR=" + c.addr}
				for _, line := range []string{"rc_pingpong -g 0", "ud_pingpong -g 1", "uc_pingpong -g 2", "rc_pingpong -g 3", "ud_pingpong -g 3", "rc_pingpong -g 7"} {
					line = "ibv_" + line + " -d mlx5_2 -c -s 500 -n 20"
					server, _ := duo{server: line, client: line + " 10.77.0.1", port: perftestPort, env: env}.run(t, hosts[0], hosts[1])
					assert.Equal(t, !c.ipv6 && !strings.Contains(line, "-g 2") && !strings.Contains(line, "-g 3"), strings.Contains(server, "GID fe80::74:7600:a4d:1"), server)
				}
				duo{server: "rping -s -V -C 10 -a PEER", client: "rping -c -V -C 10 -a PEER", env: env}.run(t, hosts[0], hosts[1])
				duo{server: "udaddy -b PEER", client: "udaddy -s PEER", env: env}.run(t, hosts[0], hosts[1])
			}
		})
	}
}

func TestStockProgramsOnACard(t *testing.T) {
	env := []string{"TCPVERBS_LIKE=" + connectX(t)}
	const ucx = "ucx_perftest PEER -t tag_bw -s 100000 -n 50 -w 5"
	for name, d := range map[string]duo{
		"perftest":          {server: "ib_send_bw -F -d mlx5_2 -x 3 -n 200", port: perftestPort},
		"its own GID":       {server: "ib_read_bw -F -d mlx5_2 -n 200", port: perftestPort},
		"with rdma_cm":      {server: "ib_write_bw -F -d mlx5_2 -R -n 200"},
		"a LID":             {server: "ibv_rc_pingpong -d mlx5_2 -n 20", port: perftestPort},
		"UCX":               {server: "ucx_perftest", client: ucx, port: ucxPort, env: []string{"UCX_TLS=rc_verbs,ud_verbs"}},
		"UCX at an index":   {server: "ucx_perftest", client: ucx, port: ucxPort, env: []string{"UCX_TLS=rc_verbs,ud_verbs", "UCX_NET_DEVICES=mlx5_2:1", "UCX_IB_GID_INDEX=1"}},
		"libfabric":         {server: "fi_pingpong -p verbs -c -I 3 -e msg", port: libfabricPort},
		"InfiniBand's LIDs": {server: "ibv_ud_pingpong -n 20", port: perftestPort, env: []string{"TCPVERBS_STRICT=1", "TCPVERBS_LIKE=" + write(t, "ib", infiniBand)}},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			d.env = slices.Concat(env, d.env)
			server, client := d.run(t, a, b)
			assert.NotContains(t, server+client, "ERROR")
		})
	}
}

const infiniBand = "hca_id: ibp5s0\nlink_layer: InfiniBand\nactive_mtu: 4096 (5)\nGID[  0]: fe80:0000:0000:0000:0200:5eff:fe00:5301\n"

// starvingRole sends twice to a QP that has no receive, and has one of its own flushed.
var starvingRole = testenv.NewRole("starving", func([]string) error {
	dev := must(provider.Open())
	pd := must(dev.AllocPD())
	from, to := must(pd.CreateQP(provider.QPInitAttr{})), must(pd.CreateQP(provider.QPInitAttr{}))
	err := to.Connect(from.Endpoint())
	attr := to.Query()
	attr.DestQPN, attr.SQPSN, attr.RQPSN, attr.RNRRetry = to.Num(), attr.RQPSN, attr.SQPSN, 1
	for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
		err = errors.Join(err, from.Modify(attr, qp.Needs(verbs.RC, attr.State)))
	}
	err = errors.Join(err, from.PostRecv(verbs.RecvWR{}), from.PostSend(verbs.SendWR{Opcode: verbs.OpSend}, verbs.SendWR{Opcode: verbs.OpSend}))
	if err == nil {
		_, _ = from.SendCQ().Next(context.Background())
	}
	return errors.Join(err, dev.Close())
})

func TestHardwareCounters(t *testing.T) {
	for _, wire := range []string{"tcp", "roce"} {
		t.Run(wire, func(t *testing.T) {
			a, b := testenv.TwoHosts(t)
			env := []string{"TCPVERBS_WIRE=" + wire, "TCPVERBS_LIKE=" + connectX(t)}
			counter := func(h *testenv.Host, device, name string) int {
				return number(t, `(?m)^(\d+)$`, h.Start(h.Verbs(env, "cat", "/sys/class/infiniband/"+device+"/ports/1/hw_counters/"+name)).Finish())
			}
			for i, verb := range []string{"write", "read", "atomic"} {
				count := 100 * (i + 1)
				duo{server: fmt.Sprintf("ib_%s_lat -F -d mlx5_2 -x 3 -n %d", verb, count), port: perftestPort, env: env}.run(t, a, b)
				assert.Equal(t, count, counter(a, "mlx5_2", "rx_"+verb+"_requests"))
			}
			assert.Zero(t, counter(a, "mlx5_0", "rx_read_requests"))

			h := oneHost(t)
			h.Start(h.Role(env, starvingRole)).Finish()
			for name, want := range map[string]int{"req_cqe_error": 2, "req_cqe_flush_error": 1, "req_rnr_retries_exceeded": 1, "resp_cqe_flush_error": 1, "req_remote_access_errors": 0} {
				assert.Equal(t, want, counter(h, "mlx5_2", name), name)
			}
			assert.Positive(t, counter(h, "mlx5_2", "out_of_buffer"))
			assert.Positive(t, counter(h, "mlx5_2", "rnr_nak_retry_err"))
		})
	}
}
