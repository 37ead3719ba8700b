package interop

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// datagramRole says when it hears a datagram. Its arguments are steps: "join GROUP",
// "ah ADDRESS", "rc ADDRESS", and "send ADDRESS QPN", which goes on for ever.
var datagramRole = testenv.NewRole("datagrams", func(args []string) error {
	const qkey = 7
	pd := must(must(provider.Open()).AllocPD())
	q := must(pd.CreateQP(provider.QPInitAttr{Type: verbs.UD}))
	mr := must(pd.RegMR(make([]byte, 100), verbs.AccessLocalWrite))
	err := q.Ready(qkey)
	if err == nil {
		err = q.PostRecv(verbs.RecvWR{SGList: []verbs.SGE{mr.SGE(0, 100)}})
	}
	for _, step := range args {
		if err != nil {
			return err
		}
		word := strings.Fields(step)
		switch gid := verbs.GIDOf(netip.MustParseAddr(word[1])); word[0] {
		case "join":
			err = q.AttachMcast(gid)
		case "ah":
			_, err = pd.CreateAH(verbs.AHAttr{Global: true, GID: gid})
		case "rc":
			err = must(pd.CreateQP(provider.QPInitAttr{})).Connect(verbs.Endpoint{GID: gid, QPN: rawQPN})
		case "send":
			wr := verbs.SendWR{Opcode: verbs.OpSend, Flags: verbs.SendSignaled, Dest: verbs.Dest{GID: gid, QPN: uint32(must(strconv.Atoi(word[2]))), QKey: qkey}}
			go func() {
				for ; q.PostSend(wr) == nil; time.Sleep(30 * time.Millisecond) {
					must(q.SendCQ().Next(context.Background()))
				}
			}()
		}
	}
	if err != nil {
		return err
	}
	fmt.Printf("QP %d is ready\n", q.Num())
	fmt.Println("heard one:", must(q.RecvCQ().Next(context.Background())).Status)
	return nil
})

func TestDatagramsFromAStranger(t *testing.T) {
	a, b := distantHosts(t)
	start := func(h *testenv.Host, steps ...string) (p *testenv.Process, at string) {
		p = h.Start(h.Role(nil, datagramRole, steps...))
		return p, fmt.Sprint(h.Addr, " ", number(t, `QP (\d+) is ready`, p.WaitOutput("is ready")))
	}
	const group, toGroup = "join 239.9.9.9", "send 239.9.9.9 16777215"
	for _, multicast := range []bool{false, true} {
		for _, naming := range []string{group, "ah 198.51.100.1", "rc 198.51.100.1", "send 198.51.100.1 77"} {
			receiver, at := start(a, group, naming)
			step := "send " + at
			if multicast {
				step = toGroup
			}
			sender, _ := start(b, step)
			if naming == group { // which names nobody
				receiver.WaitOutput("refused 198.51.100.1")
				if !multicast {
					sender.WaitOutput("does not admit this host's address")
				}
				assert.NotContains(t, receiver.Output(), "heard")
			} else {
				receiver.WaitOutput("heard")
			}
			sender.Kill()
			receiver.Kill()
		}
	}
}

func TestAStrangerIsToldWhy(t *testing.T) {
	a, b := distantHosts(t)
	server := onePing.serve(t, a)
	client := onePing.dial(b, a)
	assert.NotZero(t, client.Wait())
	assert.Contains(t, client.Output(), "does not admit this host's address")
	server.Kill()

	const ports = "--ports=24000-24003"
	command(t, a, "tcpverbs", "doctor", "--listen", ports).WaitOutput("Answering")
	doctor := command(t, b, "tcpverbs", "doctor", ports, a.Addr.String())
	assert.Equal(t, 1, doctor.Wait())
	assert.Contains(t, doctor.Output(), "24000-24003: that host does not admit")
}

func TestAResolvedAddressIsNoStranger(t *testing.T) {
	a, b := distantHosts(t)
	d := onePing
	d.server = compile(t, "resolver.c", "-lrdmacm") + " " + b.Addr.String()
	server := d.serve(t, a)
	d.dial(b, a)
	server.Finish()
}

func TestKeySettingMisspeltByTheProgramItself(t *testing.T) {
	testenv.Need(t, python)
	h := testenv.Loopback(t)
	const program = `import ctypes, os
os.environ["tcpverbs_key_file"] = "job.key"
verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = ctypes.c_void_p
print("opened", verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])))`
	out := h.Start(h.Verbs(nil, python, "-c", program)).Finish()
	assert.Contains(t, out, "did you mean TCPVERBS_KEY_FILE?")
	assert.Contains(t, out, "opened None")
}
