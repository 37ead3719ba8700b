package cm

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/fault"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// maxCandidates is how many TCP ports a CM port may be found at.
const maxCandidates = 16

// candidates returns the TCP ports of a CM port, in the order in which both a
// listener and a dialler try them. They are spread over the range, so that
// neighbouring CM ports do not crowd each other out.
func candidates(r settings.PortRange, space framing.CMSpace, port uint16) []uint16 {
	size := r.Len()
	step := max(1, (size-1)/maxCandidates)
	ports := make([]uint16, min(size, maxCandidates))
	for i := range ports {
		ports[i] = r.First + uint16((int(port)+int(space)+i*step)%size)
	}
	return ports
}

// Listen raises a ConnectRequest for each request to the ID's address and port.
// An unbound ID listens on a free port of the IPv4 wildcard.
//
// There is no backlog to set. Linux makes a dialler retry unseen when that is
// full, so holding up to MaxWaiting requests differs only in being quicker.
func (id *ID) Listen() error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if id.stage == unbound {
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
			return err
		}
	}
	if id.stage != bound {
		return fault.Invalid("cannot listen: the id has a peer, or is listening already")
	}
	wasShared := id.claim.shared
	if wasShared {
		if err := id.claim.change(id.claim.addrs, false); err != nil {
			return err
		}
	}
	d, err := id.findAcceptor()
	if err != nil {
		_ = id.claim.change(id.claim.addrs, wasShared) // at worst it stays exclusive
		return err
	}
	id.stage, id.acceptor = listening, d
	d.addListener(id)
	id.m.host.Log.Infof("rdma_cm: listening on %v, at TCP port %d", id.local, d.at.Port())
	return nil
}

func (id *ID) findAcceptor() (*acceptor, error) {
	h, addr := id.m.host, id.local.Addr().Unmap()
	switch {
	case !isWildcard(addr):
	case h.Addr.IsLoopback() && len(id.m.devices) == 1:
		addr = h.Addr // no other host could reach our QPs, so none is let in
	case !id.afOnly:
		addr = netip.IPv6Unspecified()
	}
	ports := candidates(h.CMPorts(), id.space, id.local.Port())
	for _, port := range ports {
		d, err := id.m.openAcceptor(netip.AddrPortFrom(addr, port))
		if errors.Is(err, syscall.EAFNOSUPPORT) && isWildcard(addr) {
			d, err = id.m.openAcceptor(netip.AddrPortFrom(netip.IPv4Unspecified(), port)) // the kernel has no IPv6
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			return d, err
		}
	}
	return nil, fault.New(syscall.EADDRINUSE, "rdma_cm port %d needs one of the TCP ports %v, and all are in use; widen TCPVERBS_PORTS", id.local.Port(), ports)
}

// wants reports whether a request is for this listener.
func (id *ID) wants(request framing.CMMessage) bool {
	to := request.Destination.Addr()
	return request.Space == id.space && request.Destination.Port() == id.local.Port() &&
		(slices.Contains(id.claim.addrs, to) || slices.Contains(id.claim.addrs, wildcardOf(to)))
}

// spawn returns the ID for a request to this listener.
func (id *ID) spawn(request framing.CMMessage) *ID {
	child := id.m.NewID(id.space, id.handle)
	child.stage, child.attached, child.origin = connecting, true, id
	child.remote = request.Source
	child.place(request.Destination)
	child.ackTimeout, child.tos = id.ackTimeout, request.TrafficClass
	if id.tosSet {
		child.tos = id.tos
	}
	return child
}
