// Package bridge lets the C layer reach below package provider, which sets these
// functions, so that the Go API need export nothing for C's sake. Each `any` is
// the provider object of that name.
package bridge

import (
	"github.com/tcpverbs/tcpverbs/kmodshim"
	"github.com/tcpverbs/tcpverbs/kmodshim/progress"
	"github.com/tcpverbs/tcpverbs/qp"
	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// The objects behind the provider's.
var (
	Device  func(device any) *kmodshim.Device
	Channel func(channel any) *progress.Channel
	CQ      func(cq any) *progress.CQ
	QP      func(qp any) *kmodshim.QP
	WQ      func(wq any) *kmodshim.QP
	SRQ     func(srq any) *qp.RecvQueue
)

// ParentDomain returns a second PD that is the same protection domain as pd.
var ParentDomain func(pd any) (any, error)

// Registration of memory that is no Go slice.
var (
	RegMR func(pd any, span mem.Range, access verbs.Access) (mr any, err error)
	// Rereg changes whichever of the three is not nil.
	Rereg func(mr, pd any, span *mem.Range, access *verbs.Access) error
)
