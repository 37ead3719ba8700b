package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/kmodshim/greet"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

const (
	probesAtOnce = 256
	probeTime    = 3500 * time.Millisecond // room for a SYN to be lost twice
)

// An outcome is what became of a probe of one port.
type outcome int

const (
	answered    outcome = iota
	otherKey            // tcpverbs answered, and the keys differ
	notAdmitted         // tcpverbs answered, and refuses our address
	foreign             // something else accepted the connection
	refused
	blocked
)

// Peer checks that every port of the range gets through to a host, and that
// whatever listens there has our key.
func Peer(ctx context.Context, h *host.Host, name string, report func(Finding)) {
	addr, finding := resolve(ctx, h, name)
	report(finding)
	if finding.Status == Fail {
		return
	}
	ports, causes := probeAll(ctx, h, addr)
	through := slices.Sorted(slices.Values(slices.Concat(ports[answered], ports[otherKey], ports[notAdmitted])))
	listenThere := fmt.Sprintf(`Run "tcpverbs doctor --listen" on %s, with the same --ports, and try again.`, name)
	open := fmt.Sprintf("Allow TCP ports %v, both ways, in firewalls and security groups.", h.Settings.Ports)

	if len(through) > 0 {
		report(ok("peer ports", "%s: tcpverbs answers", spans(through)))
	}
	if p := ports[answered]; p != nil {
		report(checkTranslation(ctx, h, netip.AddrPortFrom(addr, p[0])))
	}
	if p := ports[blocked]; p != nil {
		report(fail("peer ports", fmt.Sprintf("%s: %v", spans(p), causes[blocked]), "Check that the host is up. "+open))
	}
	if p := ports[notAdmitted]; p != nil {
		report(fail("peer ports", spans(p)+": that host does not admit this one's address, so rdma_cm and UD would fail",
			"Add the address to TCPVERBS_ALLOW there. If that is not set, a key on both hosts does as well."))
	}
	if p := ports[refused]; p != nil {
		report(warn("peer ports", spans(p)+": refused, so either nothing listens or a firewall rejects them",
			listenThere, "If that is running: "+open))
	}
	if p := ports[foreign]; p != nil {
		report(warn("peer ports", fmt.Sprintf("%s: open, but no tcpverbs of this version answers (%v)", spans(p), causes[foreign]),
			"Another service's ports are passed over, and do no harm. Otherwise, upgrade the older host."))
	}

	switch {
	case ports[otherKey] != nil:
		report(fail("peer key", fmt.Sprintf("%s: %v", spans(ports[otherKey]), causes[otherKey]),
			`Give both hosts the same TCPVERBS_KEY_FILE; "tcpverbs doctor" shows each one's fingerprint.`))
	case through == nil:
		report(warn("peer key", "not checked, since no tcpverbs answered", listenThere))
	case h.Key == nil:
		report(ok("peer key", "neither host uses one"))
	default:
		report(ok("peer key", "both hosts have %s", h.Key.Fingerprint()))
	}
}

// checkTranslation compares a connection's addresses at its two ends.
func checkTranslation(ctx context.Context, h *host.Host, to netip.AddrPort) Finding {
	const subject = "peer route"
	ctx, cancel := context.WithTimeout(ctx, 2*probeTime)
	defer cancel()
	const works = "Programs that connect RC queue pairs with rdma_cm work, with the client here (perftest: -R)."
	const fails = "Those that exchange GIDs themselves, as MPI and UCX do, cannot: use host networking for them."
	switch seen, err := greet.Probe(ctx, h, to); {
	case err != nil || !seen.From.IsValid():
		return warn(subject, "not checked for address translation, which that host's release cannot pass", "Upgrade that host.")
	case seen.From != h.Addr:
		return warn(subject, fmt.Sprintf("addresses are translated: that host sees %v as %v", h.Addr, seen.From), works, fails,
			fmt.Sprintf("For a server here, publish TCP ports %v under the same numbers.", h.Settings.Ports))
	case seen.At != to.Addr():
		return warn(subject, fmt.Sprintf("addresses are translated: %v leads to %v", to.Addr(), seen.At), works, fails)
	}
	return ok(subject, "no address is translated")
}

// resolve picks the host's address of the same family as the device's.
func resolve(ctx context.Context, h *host.Host, name string) (netip.Addr, Finding) {
	bare := strings.Trim(strings.TrimSpace(name), "[]")
	if _, _, err := net.SplitHostPort(name); err == nil {
		return netip.Addr{}, fail("peer", name+" has a port", "Name the host alone; --ports sets the range.")
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", bare)
	if err != nil {
		return netip.Addr{}, fail("peer", err.Error(), `Give the address that "tcpverbs doctor" shows on that host.`)
	}
	i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is4() == h.Addr.Is4() })
	if i < 0 {
		return netip.Addr{}, fail("peer", fmt.Sprintf("%s is %v, and the device is %v: one is IPv4 and one IPv6", name, addrs[0].Unmap(), h.Addr),
			"Set TCPVERBS_ADDR to an address of the same kind.")
	}
	addr := addrs[i].Unmap()
	if h.Addr.IsLoopback() && !h.IsLocal(addr) {
		return netip.Addr{}, fail("peer", fmt.Sprintf("%v cannot be reached from the device's address, %v", addr, h.Addr),
			"Set TCPVERBS_ADDR to the interface that faces that host.")
	}
	return addr, ok("peer", "%v; trying ports %v", addr, h.Settings.Ports)
}

// probeAll returns the ports of each outcome, in order, and the first one's error.
func probeAll(ctx context.Context, h *host.Host, addr netip.Addr) (map[outcome][]uint16, map[outcome]error) {
	all := portsOf(h.Settings.Ports)
	outcomes, errs := make([]outcome, len(all)), make([]error, len(all))
	var wg sync.WaitGroup
	turns := make(chan struct{}, probesAtOnce)
	for i, port := range all {
		turns <- struct{}{}
		wg.Go(func() {
			outcomes[i], errs[i] = probe(ctx, h, netip.AddrPortFrom(addr, port))
			<-turns
		})
	}
	wg.Wait()

	ports, causes := map[outcome][]uint16{}, map[outcome]error{}
	for i, o := range outcomes {
		ports[o] = append(ports[o], all[i])
		if causes[o] == nil {
			causes[o] = errs[i]
		}
	}
	return ports, causes
}

func probe(ctx context.Context, h *host.Host, to netip.AddrPort) (outcome, error) {
	// A connection of its own tells a silent service from a silent firewall.
	connecting, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	conn, err := greet.Connect(connecting, h, to, h.Options())
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return refused, err
	case errors.Is(err, context.DeadlineExceeded):
		return blocked, fmt.Errorf("no answer within %v", probeTime)
	case err != nil:
		return blocked, err
	}
	_ = conn.Close()

	greeting, cancel := context.WithTimeout(ctx, 2*probeTime)
	defer cancel()
	switch _, err := greet.Probe(greeting, h, to); {
	case err == nil:
		return answered, nil
	case errors.Is(err, greet.ErrNotAdmitted):
		return notAdmitted, err
	case errors.Is(err, greet.ErrKey):
		return otherKey, err
	default:
		return foreign, err
	}
}
