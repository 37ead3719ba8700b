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
