package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

const moveRange = "Set TCPVERBS_PORTS to another range, the same on every host."

func portsOf(r settings.PortRange) []uint16 {
	ports := make([]uint16, r.Len())
	for i := range ports {
		ports[i] = r.First + uint16(i)
	}
	return ports
}

// listen opens a listener that answers probes and nothing else.
func listen(h *host.Host, port uint16) (*greet.Listener, error) {
	return greet.Listen(h, netip.AddrPortFrom(h.Addr, port), func(c *greet.Conn, _ framing.Greeting) { _ = c.Close() })
}

// checkPorts listens on each port for a moment, as a device would.
func checkPorts(h *host.Host) Finding {
	all := h.Settings.Ports
	var freeSlots, freeCM int
	for i, port := range portsOf(all) {
		l, err := listen(h, port)
		switch {
		case errors.Is(err, unix.EADDRINUSE):
			continue
		case errors.Is(err, unix.EACCES):
			return fail("ports", fmt.Sprintf("this user may not listen on port %d", port), moveRange)
		case err != nil:
			return fail("ports", err.Error(), "Check that the address is up, and that this process may open TCP sockets.")
		case i < h.Slots():
			freeSlots++
		default:
			freeCM++
		}
		_ = l.Close()
	}
	text := fmt.Sprintf("%v: %d of %d free for devices, %d of %d for rdma_cm", all, freeSlots, h.Slots(), freeCM, h.CMPorts().Len())
	who := fmt.Sprintf(`To see who has them: ss -tlpn 'sport >= %d and sport <= %d'`, all.First, all.Last)
	if freeSlots == 0 {
		return fail("ports", text, who, moveRange)
	}
	if freeCM == 0 {
		return warn("ports", text, who, moveRange)
	}
	if exposedToDials(all) {
		return warn("ports", text+", but outgoing connections may take them",
			fmt.Sprintf("Add %v to the sysctl net.ipv4.ip_local_reserved_ports, or:", all), moveRange)
	}
	return ok("ports", "%s", text)
}

// exposedToDials reports whether the kernel may give a port of r to an outgoing connection.
func exposedToDials(r settings.PortRange) bool {
	var low, high uint16
	if _, err := fmt.Sscan(sysctl("net/ipv4/ip_local_port_range"), &low, &high); err != nil {
		return false
	}
	reserved := reservedPorts()
	return slices.ContainsFunc(portsOf(r), func(port uint16) bool {
		return low <= port && port <= high &&
			!slices.ContainsFunc(reserved, func(x settings.PortRange) bool { return x.First <= port && port <= x.Last })
	})
}

func reservedPorts() []settings.PortRange {
	var ranges []settings.PortRange
	for item := range strings.SplitSeq(sysctl("net/ipv4/ip_local_reserved_ports"), ",") {
		var r settings.PortRange
		if n, _ := fmt.Sscanf(item, "%d-%d", &r.First, &r.Last); n > 0 { // one port, or a range
			ranges = append(ranges, settings.PortRange{First: r.First, Last: max(r.First, r.Last)})
		}
	}
	return ranges
}

// Listen answers probes on every free port of the range until stop is called,
// so that Peer on another host can tell a firewall from an unused port.
func Listen(h *host.Host) (ports int, stop func(), err error) {
	var listeners []*greet.Listener
	stop = func() {
		for _, l := range listeners {
			_ = l.Close()
		}
	}
	for _, port := range portsOf(h.Settings.Ports) {
		l, err := listen(h, port)
		if errors.Is(err, unix.EADDRINUSE) {
			continue
		}
		if err != nil {
			stop()
			return 0, nil, err
		}
		listeners = append(listeners, l)
	}
	return len(listeners), stop, nil
}
