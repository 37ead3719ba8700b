package provider

import (
	"fmt"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/inject"
	"github.com/tcpverbs/tcpverbs/internal/report"
	"github.com/tcpverbs/tcpverbs/kmodshim/bridge"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// This file has the provider's part in traces, injected faults and strict mode.

// kindVerbs names the calls that make and close each kind, less their "ibv_".
var kindVerbs = [kindCount][2]string{
	kindQP: {"create_qp", "destroy_qp"}, kindSRQ: {"create_srq", "destroy_srq"}, kindCQ: {"create_cq", "destroy_cq"},
	kindChannel: {"create_comp_channel", "destroy_comp_channel"}, kindMW: {"alloc_mw", "dealloc_mw"}, kindMR: {"reg_mr", "dereg_mr"},
	kindFlow: {"create_flow", "destroy_flow"}, kindCounters: {"create_counters", "destroy_counters"},
	kindTable: {"create_rwq_ind_table", "destroy_rwq_ind_table"}, kindWQ: {"create_wq", "destroy_wq"},
	kindDM: {"alloc_dm", "free_dm"}, kindAH: {"create_ah", "destroy_ah"}, kindXRCD: {"open_xrcd", "close_xrcd"}, kindPD: {"alloc_pd", "dealloc_pd"},
}

// traced records a call and its result, and returns that.
func (d *Device) traced(err error, format string, args ...any) error {
	switch {
	case d.trace == nil:
	case err != nil:
		d.trace.Notef("%s = %s: %v", fmt.Sprintf(format, args...), unix.ErrnoName(fault.Errno(err)), err)
	default:
		d.trace.Notef(format, args...)
	}
	return err
}

// name names the object by its kind, and by its QP number or else its place among those that the device has made.
func (o *object) name() string {
	if o.qpn != 0 {
		return fmt.Sprintf("QP %#x", o.qpn)
	}
	return fmt.Sprintf("%s %d", kindNames[o.kind], o.serial)
}

// traceCreation records the making of o.
func (d *Device) traceCreation(o *object, uses []*object, err error) error {
	if verb := kindVerbs[o.kind][0]; d.trace != nil && verb != "" {
		var args []string
		for _, used := range uses {
			args = append(args, used.name())
		}
		if o.describe != nil {
			args = append(args, o.describe())
		}
		call := fmt.Sprintf("ibv_%s(%s)", verb, strings.Join(args, ", "))
		if err == nil {
			call += " = " + o.name()
		}
		_ = d.traced(err, "%s", call)
	}
	o.describe = nil
	return err
}

// describeAttr lists the attributes that a mask selects.
func describeAttr(a *verbs.QPAttr, mask verbs.QPAttrMask) string {
	var words []string
	for _, field := range []struct {
		bit    verbs.QPAttrMask
		format string
		value  any
	}{
		{verbs.AttrState, "qp_state=%v", a.State}, {verbs.AttrAccess, "qp_access_flags=%#x", uint32(a.Access)}, {verbs.AttrQKey, "qkey=%#x", a.QKey},
		{verbs.AttrAH, "ah_attr=%+v", a.AH}, {verbs.AttrPathMTU, "path_mtu=%d", 128 << a.PathMTU}, {verbs.AttrDestQPN, "dest_qp_num=%#x", a.DestQPN},
		{verbs.AttrRQPSN, "rq_psn=%#x", a.RQPSN}, {verbs.AttrSQPSN, "sq_psn=%#x", a.SQPSN}, {verbs.AttrTimeout, "timeout=%d", a.Timeout},
		{verbs.AttrRetryCount, "retry_cnt=%d", a.RetryCount}, {verbs.AttrRNRRetry, "rnr_retry=%d", a.RNRRetry},
		{verbs.AttrMinRNRTimer, "min_rnr_timer=%d", a.MinRNRTimer}, {verbs.AttrMaxRdAtomic, "max_rd_atomic=%d", a.MaxRdAtomic},
		{verbs.AttrMaxDestRdAtomic, "max_dest_rd_atomic=%d", a.MaxDestRdAtomic}, {verbs.AttrPort, "port_num=%d", a.Port},
		{verbs.AttrPKeyIndex, "pkey_index=%d", a.PKeyIndex}, {verbs.AttrRateLimit, "rate_limit=%d", a.RateLimit},
	} {
		if mask&field.bit != 0 {
			words = append(words, fmt.Sprintf(field.format, field.value))
		}
	}
	return strings.Join(words, " ")
}

// injected returns the error of a verb that a rule makes fail.
func (d *Device) injected(verb string, errno syscall.Errno) error {
	switch {
	case d.shim.Dead():
		return fault.New(syscall.EIO, "the device has had a fatal error, which was injected")
	case d.shim.Host().Faults.Fails(verb, inject.Place{Device: d.shim.Host().Name}):
		return fault.Limit(errno, "the fault was injected")
	}
	return nil
}

func init() { bridge.ReportLeftovers = reportLeftovers }

func reportLeftovers(device any, when string, inheritedPDs uint32) {
	d := device.(*Device)
	if !d.shim.Host().Settings.Strict || !d.mu.TryLock() { // another thread is still at work
		return
	}
	defer d.mu.Unlock()
	var left []string
	for k, objects := range d.objects {
		n := 0
		for o := range objects {
			if o.kind != kindPD || o.serial > inheritedPDs {
				n++
			}
		}
		if n > 0 {
			left = append(left, countOf(n, kind(k)))
		}
	}
	if left != nil && d.check.Checks() {
		d.check.Called(report.Leak, "%s with objects left open: %s", when, strings.Join(left, ", "))
	} else if left != nil {
		d.shim.Host().Log.Warnf("strict: %s with objects left open: %s", when, strings.Join(left, ", "))
	}
}

func countOf(n int, k kind) string {
	if n == 1 {
		return "1 " + kindNames[k]
	}
	return fmt.Sprintf("%d %ss", n, kindNames[k])
}
