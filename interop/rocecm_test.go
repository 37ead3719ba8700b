package interop

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestOtherWireIsSuggested(t *testing.T) {
	for server, client := range map[string]string{"tcp": "roce", "roce": "tcp"} {
		a, b := testenv.TwoHosts(t)
		duo{server: "rping -s", env: []string{"TCPVERBS_WIRE=" + server}}.serve(t, a)
		for _, from := range []*testenv.Host{a, b} {
			level := "warn"
			if from == b && client == "tcp" {
				level = "info" // from there it looks like any closed port, which programs expect
			}
			p := duo{client: "rping -c -C 1 -a PEER", env: []string{"TCPVERBS_WIRE=" + client, "TCPVERBS_LOG=" + level}}.dial(from, a)
			p.Wait()
			assert.Contains(t, p.Output(), "RDMA_CM_EVENT_REJECTED, error 8")
			assert.Contains(t, p.Output(), "TCPVERBS_WIRE")
		}
	}
}

func TestManyProcessesShareRoCEsPort(t *testing.T) {
	a, _ := testenv.TwoHosts(t)
	var pairs []duo
	var all []*testenv.Process
	for i := range 32 {
		options := fmt.Sprintf(" -V -C 3 -p %d", 7000+i)
		d := duo{server: "rping -s" + options, client: "rping -c -a PEER" + options, env: []string{"TCPVERBS_WIRE=roce"}}
		pairs, all = append(pairs, d), append(all, d.serve(t, a))
	}
	for _, d := range pairs {
		all = append(all, d.dial(a, a))
	}
	for _, p := range all {
		requireMoved(t, p.Finish(), 100)
	}
}

func TestRoCEEndsAgreeOnThePathMTU(t *testing.T) {
	hosts := testenv.NewNetwork(t, 2, testenv.Options{MTU: 9000}).Hosts
	hosts[0].Run("ip", "link", "set", "eth0", "mtu", "1500")
	d := duo{server: "rping -s -V -C 3 -S 9000", client: "rping -c -V -C 3 -S 9000 -a PEER", env: []string{"TCPVERBS_WIRE=roce"}, moved: 54_000}
	server, _ := d.run(t, hosts[0], hosts[1])
	assert.Contains(t, server, "a path MTU of 4096 bytes, and the port has 1024")
	d.run(t, hosts[1], hosts[0])
}

func TestRoCERefusesASourceThatIsNoGID(t *testing.T) {
	hosts := testenv.NewNetwork(t, 2, testenv.Options{IPv6: true}).Hosts
	for i, h := range hosts {
		h.Run("ip", "addr", "flush", "eth0", "scope", "link")
		h.Run("ip", "addr", "add", fmt.Sprintf("fe80::%d/64", i+1), "dev", "eth0", "nodad")
	}
	p := duo{client: "rping -c -a fe80::1%eth0", env: []string{"TCPVERBS_WIRE=roce"}}.dial(hosts[1], hosts[0])
	p.WaitOutput("RDMA_CM_EVENT_UNREACHABLE")
	assert.Contains(t, p.Output(), "fe80::2 is none")
}
