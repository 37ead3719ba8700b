package qp

import (
	"cmp"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/verbs"
)

const (
	psnMask = 1<<24 - 1

	portAttrs  = verbs.AttrPKeyIndex | verbs.AttrPort
	pathAttrs  = verbs.AttrAH | verbs.AttrPathMTU | verbs.AttrDestQPN | verbs.AttrRQPSN
	retryAttrs = verbs.AttrTimeout | verbs.AttrRetryCount | verbs.AttrRNRRetry | verbs.AttrMaxRdAtomic
	replyAttrs = verbs.AttrMaxDestRdAtomic | verbs.AttrMinRNRTimer
	rightAttrs = verbs.AttrAccess | verbs.AttrQKey
	liveAttrs  = rightAttrs | verbs.AttrCurState | verbs.AttrMinRNRTimer | verbs.AttrPathMigState | verbs.AttrRateLimit
)

type transition struct{ from, to verbs.QPState }

// transitions holds the attributes that each move needs and those that it also
// takes, for all transports together. Any state may move to RESET or ERR.
var transitions = map[transition]struct{ needs, takes verbs.QPAttrMask }{
	{verbs.StateReset, verbs.StateInit}: {needs: portAttrs | rightAttrs},
	{verbs.StateInit, verbs.StateInit}:  {takes: portAttrs | rightAttrs},
	{verbs.StateInit, verbs.StateRTR}:   {pathAttrs | replyAttrs, rightAttrs | verbs.AttrPKeyIndex | verbs.AttrRateLimit},
	{verbs.StateRTR, verbs.StateRTS}:    {verbs.AttrSQPSN | retryAttrs, liveAttrs},
	{verbs.StateRTS, verbs.StateRTS}:    {takes: liveAttrs},
	{verbs.StateRTS, verbs.StateSQD}:    {takes: verbs.AttrNotifySQDrained},
	{verbs.StateSQD, verbs.StateRTS}:    {takes: liveAttrs},
	{verbs.StateSQD, verbs.StateSQD}:    {takes: liveAttrs | portAttrs | retryAttrs | replyAttrs | verbs.AttrAH},
	{verbs.StateSQE, verbs.StateRTS}:    {takes: rightAttrs | verbs.AttrCurState},
}

// foreign holds the attributes that a transport does not have.
var foreign = map[verbs.QPType]verbs.QPAttrMask{
	verbs.RC:      verbs.AttrQKey,
	verbs.XRCSend: verbs.AttrQKey | replyAttrs,
	verbs.XRCRecv: verbs.AttrQKey | retryAttrs&^verbs.AttrTimeout,
	verbs.UC:      verbs.AttrQKey | retryAttrs | replyAttrs,
	verbs.UD:      verbs.AttrAccess | pathAttrs | retryAttrs | replyAttrs | verbs.AttrPathMigState,

	verbs.RawPacket: ^(verbs.AttrState | verbs.AttrCurState | verbs.AttrPort | verbs.AttrRateLimit),
}

// Needs returns the attributes that a transport needs to climb one state, to `to`.
func Needs(t verbs.QPType, to verbs.QPState) verbs.QPAttrMask {
	return verbs.AttrState | transitions[transition{to - 1, to}].needs&^foreign[t]
}

// Query returns the QP's attributes.
func (q *QP) Query() verbs.QPAttr {
	a := q.attr
	a.CurState, a.Cap, a.SQDraining = a.State, q.config.Cap, q.Requester.draining()
	return a
}

// Check returns the attributes that the QP would have after a modification, or
// why it is refused. It changes nothing.
func (q *QP) Check(a verbs.QPAttr, mask verbs.QPAttrMask) (verbs.QPAttr, error) {
	from, next := q.attr.State, q.attr
	if q.typ != q.config.Type { // Linux passes over the attributes of XRC's other half
		mask &^= foreign[q.typ] &^ verbs.AttrQKey
	}
	if mask&verbs.AttrState != 0 {
		next.State = a.State
	}
	rule, allowed := transitions[transition{from, next.State}]
	needs := rule.needs &^ foreign[q.typ]
	extra := mask &^ (verbs.AttrState | needs | rule.takes&^foreign[q.typ])
	switch {
	case !allowed && next.State != verbs.StateReset && next.State != verbs.StateErr:
		return next, fault.Invalid("a QP cannot move from %v to %v", from, next.State)
	case mask&verbs.AttrAltPath != 0:
		return next, fault.Limit(syscall.EOPNOTSUPP, "IBV_QP_ALT_PATH is not supported")
	case needs&^mask != 0:
		return next, fault.Invalid("moving an %v QP from %v to %v needs %v", q.typ, from, next.State, needs&^mask)
	case extra != 0:
		return next, fault.Invalid("moving an %v QP from %v to %v does not take %v", q.typ, from, next.State, extra)
	case mask&verbs.AttrCurState != 0 && a.CurState != from:
		return next, fault.Invalid("cur_qp_state is %v, but the QP is in %v", a.CurState, from)
	}
	next.NotifySQDrained = next.NotifySQDrained && next.State == from
	merge(&next, &a, mask)
	err := cmp.Or(checkRanges(&next, mask), checkCard(q.config.Card, &next), q.probe.checkAttr(&next, mask))
	if err != nil || mask&verbs.AttrAH == 0 {
		return next, err
	}
	source, peer, err := q.config.Sources.Resolve(&next.AH)
	switch {
	case err != nil:
		return next, err
	case peer.IsMulticast():
		return next, fault.Invalid("an %v QP cannot be aimed at the multicast group %v", q.config.Type, peer)
	case from == verbs.StateSQD && (peer != q.peer || source != q.source):
		return next, fault.Invalid("the QP is connected to %v, and cannot move to %v", q.peer, peer)
	}
	return next, nil
}

func merge(dst, src *verbs.QPAttr, mask verbs.QPAttrMask) {
	take(&dst.NotifySQDrained, src.NotifySQDrained, mask&verbs.AttrNotifySQDrained)
	take(&dst.Access, src.Access, mask&verbs.AttrAccess)
	take(&dst.PKeyIndex, src.PKeyIndex, mask&verbs.AttrPKeyIndex)
	take(&dst.Port, src.Port, mask&verbs.AttrPort)
	take(&dst.QKey, src.QKey, mask&verbs.AttrQKey)
	take(&dst.AH, src.AH, mask&verbs.AttrAH)
	take(&dst.PathMTU, src.PathMTU, mask&verbs.AttrPathMTU)
	take(&dst.Timeout, src.Timeout, mask&verbs.AttrTimeout)
	take(&dst.RetryCount, src.RetryCount, mask&verbs.AttrRetryCount)
	take(&dst.RNRRetry, src.RNRRetry, mask&verbs.AttrRNRRetry)
	take(&dst.RQPSN, src.RQPSN&psnMask, mask&verbs.AttrRQPSN)
	take(&dst.SQPSN, src.SQPSN&psnMask, mask&verbs.AttrSQPSN)
	take(&dst.MaxRdAtomic, src.MaxRdAtomic, mask&verbs.AttrMaxRdAtomic)
	take(&dst.MaxDestRdAtomic, src.MaxDestRdAtomic, mask&verbs.AttrMaxDestRdAtomic)
	take(&dst.MinRNRTimer, src.MinRNRTimer, mask&verbs.AttrMinRNRTimer)
	take(&dst.DestQPN, src.DestQPN, mask&verbs.AttrDestQPN)
	take(&dst.RateLimit, src.RateLimit, mask&verbs.AttrRateLimit)
}

func take[T any](field *T, value T, selected verbs.QPAttrMask) {
	if selected != 0 {
		*field = value
	}
}

func checkRanges(a *verbs.QPAttr, mask verbs.QPAttrMask) error {
	for _, r := range []struct {
		attr               verbs.QPAttrMask
		value, least, most uint32
	}{
		{verbs.AttrPort, uint32(a.Port), 1, 1},
		{verbs.AttrPKeyIndex, uint32(a.PKeyIndex), 0, 0},
		{verbs.AttrPathMTU, uint32(a.PathMTU), uint32(verbs.MTU256), uint32(verbs.MTU4096)},
		{verbs.AttrDestQPN, a.DestQPN, 0, verbs.MulticastQPN},
		{verbs.AttrTimeout, uint32(a.Timeout), 0, 31},
		{verbs.AttrRetryCount, uint32(a.RetryCount), 0, 7},
		{verbs.AttrRNRRetry, uint32(a.RNRRetry), 0, 7},
		{verbs.AttrMinRNRTimer, uint32(a.MinRNRTimer), 0, 31},
		{verbs.AttrMaxRdAtomic, uint32(a.MaxRdAtomic), 0, framing.MaxReads},
		{verbs.AttrMaxDestRdAtomic, uint32(a.MaxDestRdAtomic), 0, framing.MaxReads},
	} {
		if mask&r.attr != 0 && (r.value < r.least || r.value > r.most) {
			return fault.Invalid("%v is %d, and must be from %d to %d", r.attr, r.value, r.least, r.most)
		}
	}
	return nil
}

// Apply gives the QP attributes that Check returned.
func (q *QP) Apply(next verbs.QPAttr) {
	q.stateChanging(&next)
	switch next.State {
	case verbs.StateReset:
		q.Reset()
	case verbs.StateErr:
		q.enterError()
	default:
		q.probe.traceState(next.State)
		q.attr, q.cause = next, nil
		if q.peer == (verbs.GID{}) && next.State == verbs.StateRTR && q.config.Type != verbs.UD {
			q.source, q.peer, _ = q.config.Sources.Resolve(&next.AH)
		}
		q.openQueues()
		q.Requester.settle()
	}
}

// openQueues tells posters what the QP takes in its present state.
func (q *QP) openQueues() {
	if q.config.Hashes {
		return
	}
	if q.attr.State >= verbs.StateRTS {
		q.Requester.sq.Shared.Takes.Store(q.config.bounds.opcodes)
	}
	if rq := q.Responder.rq; q.attr.State != verbs.StateReset && !rq.shared && q.typ != verbs.XRCSend {
		rq.ring.Shared.Takes.Store(1)
	}
}
