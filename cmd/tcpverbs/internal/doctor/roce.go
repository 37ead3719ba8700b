package doctor

import (
	"fmt"
	"strconv"

	"github.com/tcpverbs/tcpverbs/kmodshim/host"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// checkRoCE stands in for the checks of TCP's ports.
func checkRoCE(h *host.Host, report func(Finding)) {
	if err := port.Probe(); err != nil {
		report(fail("port", err.Error(), "Or use the TCP wire, which shares a host with anything."))
	} else {
		report(ok("port", "UDP %d is free, or held by this user's tcpverbs", port.Number))
	}
	report(checkMTU(h))
	const fullWindow = 2 << 20
	if limit, err := strconv.Atoi(sysctl("net/core/rmem_max")); err == nil && limit < fullWindow {
		report(warn("buffer", fmt.Sprintf("net.core.rmem_max is %d, so bursts are lost: RC slows down, and UC and UD drop them", limit),
			"As root on the host: sysctl net.core.rmem_max=4194304"))
	}
}

func checkMTU(h *host.Host) Finding {
	text := fmt.Sprintf("active_mtu is %d, since %s has an MTU of %d", 128<<h.ActiveMTU(), h.Iface.Name, h.MTU())
	if h.ActiveMTU() < verbs.MTU1024 {
		return warn("MTU", text, "Many programs ask for a path_mtu of 1024, which takes an MTU of 1120.")
	}
	return ok("MTU", "%s; a QP and its peer need the same path_mtu", text)
}
