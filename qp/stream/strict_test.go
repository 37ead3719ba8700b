package stream

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/check"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// strictWorld returns a strict node and one that is not, which serves so many reads.
func strictWorld(t *testing.T, serves uint8) (a, b *node) {
	a, b = newWorld(t, 0, func(attr *verbs.QPAttr) { attr.MaxDestRdAtomic = serves })
	checker := check.New(check.Config{Say: func(r *report.Report) { a.warnings = append(a.warnings, errors.New(r.Message)) }})
	a.qp.Probe(qp.Probes{Strict: true, Checker: checker, ActiveMTU: func() verbs.MTU { return verbs.MTU4096 }, Faults: new(inject.Set)})
	a.qp.Reset() // the check follows a QP from there
	a.climb(verbs.RC, nil)
	a.stream.Agree(&framing.Greeting{PathMTU: uint8(verbs.MTU1024), Serves: serves})
	return a, b
}

func TestAFenceLetsResultsLandInASendBuffer(t *testing.T) {
	for name, c := range map[string]struct {
		fetch    verbs.Opcode
		flags    []verbs.SendFlags // of the writes after it
		scribble bool              // on their buffer, once they have left
		warnings int
	}{
		"a read":                   {verbs.OpRead, []verbs.SendFlags{verbs.SendFence}, false, 0},
		"an atomic":                {verbs.OpFetchAdd, []verbs.SendFlags{verbs.SendFence}, false, 0},
		"requests after the fence": {verbs.OpRead, []verbs.SendFlags{verbs.SendFence, 0, 0}, false, 0},
		"no fence":                 {verbs.OpRead, []verbs.SendFlags{0}, false, 1},
		"a change by the program":  {verbs.OpRead, []verbs.SendFlags{verbs.SendFence, 0}, true, 1},
	} {
		a, b := strictWorld(t, 16)
		buffer := make([]byte, 8)
		_, local := a.register(buffer)
		_, alias := a.register(buffer)
		if c.flags[0] == 0 {
			alias = local
		}
		_, remote := b.register(noise(16, 1))
		a.post(verbs.SendWR{Opcode: c.fetch, SGList: []verbs.SGE{local}, RemoteAddr: remote.Addr, RKey: remote.LKey})
		for _, flags := range c.flags {
			a.post(verbs.SendWR{Opcode: verbs.OpWrite, Flags: flags, SGList: []verbs.SGE{alias}, RemoteAddr: remote.Addr + 8, RKey: remote.LKey})
		}
		for _, n := range []*node{a, b, a} {
			n.transmit(1000, 1000)
			n.deliver(1000, false)
		}
		if c.scribble {
			buffer[0]++
		}
		a.run(1000, 1000)
		require.False(t, a.qp.Requester.Outstanding(), name)
		assert.Len(t, a.warnings, c.warnings, name)
	}
}

func TestReadsBeyondWhatACardServesEndBothQPs(t *testing.T) {
	for serves, most := range map[uint8]int{0: 0, 1: 1, 2: 2, 3: 4, 5: 8, 8: 8} {
		a, b := strictWorld(t, serves)
		for range most + 1 {
			a.post(verbs.SendWR{Opcode: verbs.OpRead, Flags: verbs.SendSignaled})
		}
		a.run(1000, 1000)
		wcs := drain(a.sends)
		require.Len(t, wcs, most+1)
		assert.Equal(t, verbs.RemInvReqErr, wcs[most].Status, "max_dest_rd_atomic %d", serves)
		assert.Equal(t, verbs.StateErr, b.qp.State())
		assert.Equal(t, []verbs.EventType{verbs.EventQPReqErr}, b.events)
	}
}
