package ucma

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestLayoutsMatchTheKernelsHeader(t *testing.T) {
	testenv.Need(t, "cc")
	const ece = 8 // which ours leave off
	source := "#include <rdma/rdma_user_cm.h>\n"
	for name, size := range map[string]int{
		"cmd_hdr": binary.Size(header{}), "create_id": binary.Size(createID{}), "destroy_id": binary.Size(destroyID{}),
		"bind_ip": binary.Size(bindIP{}), "resolve_ip": binary.Size(resolveIP{}), "query_route_resp": binary.Size(queryRouteResp{}),
		"connect": binary.Size(connect{}) + ece, "accept": binary.Size(accept{}) + ece, "reject": binary.Size(reject{}),
		"ud_param": binary.Size(udParam{}), "join_ip_mcast": binary.Size(joinIPMcast{}), "event_resp": binary.Size(eventResp{}),
		"set_option": binary.Size(setOption{}), "migrate_id": binary.Size(migrateID{}),
	} {
		source += fmt.Sprintf("_Static_assert(sizeof(struct rdma_ucm_%s) == %d, %[1]q);\n", name, size)
	}
	source += fmt.Sprintf("_Static_assert(sizeof(struct ib_uverbs_qp_attr) == %d && RDMA_USER_CM_CMD_MIGRATE_ID == %d, \"\");\n", binary.Size(qpAttr{}), cmdMigrateID)
	path := filepath.Join(t.TempDir(), "layout.c")
	require.NoError(t, os.WriteFile(path, []byte(source), 0o600))
	testenv.Run(t, exec.Command("cc", "-fsyntax-only", path))
}

// nowhere is memory that reads as ones, and takes any write.
type nowhere struct{}

func (nowhere) Write(uint64, []byte) error { return nil }
func (nowhere) Read(_ uint64, p []byte) error {
	copy(p, []byte{1, 1, 1, 1})
	return nil
}

func encode(cmd uint32, args any) []byte {
	p, _ := binary.Append(nil, binary.NativeEndian, header{cmd, uint16(binary.Size(args)), 1000})
	p, _ = binary.Append(p, binary.NativeEndian, args)
	return p
}

// FuzzCommands runs a sequence of commands. The device is on loopback, from where
// no address that the fuzzer makes up can be dialled.
func FuzzCommands(f *testing.F) {
	s := settings.Default()
	ports := testenv.Ports(f)
	s.Addr, s.Ports = "127.0.0.1", settings.PortRange(ports)
	h, err := host.New(s)
	require.NoError(f, err)
	h.Log = nil
	at, create := sockaddrOf(netip.MustParseAddrPort("127.0.0.1:7")), encode(cmdCreateID, createID{UID: 1, Response: 1, PS: psTCP})
	f.Add(slices.Concat(create, encode(cmdSetOption, setOption{Name: optionReuseAddr, Length: 4}), encode(cmdBindIP, bindIP{Addr: at}), encode(cmdListen, listen{}),
		create, encode(cmdResolveIP, resolveIP{ID: 1, Dst: at}), encode(cmdResolveRoute, resolveRoute{ID: 1}), encode(cmdQueryRoute, query{1, 1, 0}),
		encode(cmdConnect, connect{ID: 1, Param: connParam{Valid: 1}}), encode(cmdGetEvent, getEvent{1}), encode(cmdInitQPAttr, initQPAttr{1, 1, 1}),
		encode(cmdAccept, accept{ID: 1}), encode(cmdReject, reject{ID: 1}), encode(cmdDisconnect, disconnect{1}), encode(cmdDestroyID, destroyID{Response: 1})))
	f.Add(slices.Concat(encode(cmdCreateID, createID{UID: 1, Response: 1, PS: psUDP}), encode(cmdBindIP, bindIP{Addr: at}),
		encode(cmdJoinIPMcast, joinIPMcast{Response: 1, Addr: sockaddrOf(netip.MustParseAddrPort("239.1.1.1:0"))}),
		encode(cmdLeaveMcast, destroyID{Response: 1}), encode(cmdMigrateID, migrateID{Response: 1}), encode(cmdNotify, notifyCmd{0, 4})))
	f.Fuzz(func(t *testing.T, commands []byte) {
		server := New(kmodshim.NewManager([]*host.Host{h}), []uint64{1}, nowhere{}, nil)
		fd, err := server.Open()
		require.NoError(t, err)
		for len(commands) >= 8 {
			size := min(len(commands), 8+int(binary.NativeEndian.Uint16(commands[4:])))
			if err := server.Write(fd, commands[:size]); err != nil {
				require.ErrorAs(t, err, new(syscall.Errno), "every refusal has an errno")
			}
			commands = commands[size:]
		}
		require.NoError(t, server.Close(fd))
		require.Empty(t, server.byID)
	})
}
