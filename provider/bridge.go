package provider

import (
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func init() {
	bridge.Device = func(d any) *kmodshim.Device { return d.(*Device).shim }
	bridge.Channel = func(ch any) *progress.Channel { return &ch.(*CompChannel).shim }
	bridge.CQ = func(c any) *progress.CQ { return c.(*CQ).shim }
	bridge.QP = func(q any) *kmodshim.QP { return q.(*QP).shim }
	bridge.WQ = func(w any) *kmodshim.QP { return w.(*WQ).shim }
	bridge.SRQ = func(s any) *qp.RecvQueue { return s.(*SRQ).queue }
	bridge.ParentDomain = func(pd any) (any, error) {
		of := pd.(*PD)
		return of.dev.newPD(of.domain, &of.object)
	}
	bridge.RegMR = func(pd any, span mem.Range, access verbs.Access) (any, error) { return pd.(*PD).register(span, access) }
	bridge.Rereg = func(mr, pd any, span *mem.Range, access *verbs.Access) error {
		to, _ := pd.(*PD)
		return mr.(*MR).change(to, span, access)
	}
}
