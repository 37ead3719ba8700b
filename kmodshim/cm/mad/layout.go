package mad

import "net/netip"

// What every REQ of ours says. The timeouts and retries are Linux's.
const (
	responseTimeout = 20 // 4.3 s
	maxRetries      = 15
	defaultPKey     = 0xffff
	permissiveLID   = 0xffff
	hopLimit        = 64
	ackDelay        = 15 // 134 ms, since a process may be off its core
	noFailover      = 1
)

// codec reads or writes the fields of a message, so that each layout is stated once.
type codec struct {
	p       []byte
	writing bool
}

// field moves a number that starts so many bits into a byte.
func field[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c codec, v *T, at, bit, width int) {
	var read T
	for i := range width {
		n := 8*at + bit + i
		if c.writing {
			c.p[n/8] |= byte(*v>>(width-1-i)&1) << (7 - n%8)
		}
		read = read<<1 | T(c.p[n/8]>>(7-n%8)&1)
	}
	*v = read
}

// constant writes a field that we never read.
func (c codec) constant(v uint64, at, bit, width int) { field(c, &v, at, bit, width) }

func (c codec) flag(v *bool, at, bit int) {
	var n uint8
	if *v {
		n = 1
	}
	field(c, &n, at, bit, 1)
	*v = n != 0
}

// address moves one of 4 or 16 bytes.
func (c codec) address(v *netip.Addr, at, size int) {
	if c.writing {
		whole := v.As16()
		copy(c.p[at:], whole[16-size:])
	}
	addr, _ := netip.AddrFromSlice(c.p[at : at+size])
	*v = addr.Unmap()
}

// walk moves all of m but its private data, and returns the place of that.
func (m *Message) walk(c codec) []byte {
	switch m.Kind {
	case REQ:
		m.walkREQ(c)
		return m.walkAddresses(codec{c.p[140:], c.writing})
	case SIDRREQ:
		field(c, &m.Local, 0, 0, 32)
		c.constant(defaultPKey, 4, 0, 16)
		field(c, &m.Service, 8, 0, 64)
		return m.walkAddresses(codec{c.p[16:], c.writing})
	case SIDRREP:
		field(c, &m.Remote, 0, 0, 32)
		field(c, &m.Reason, 4, 0, 8)
		field(c, &m.QPN, 8, 0, 24)
		field(c, &m.Service, 12, 0, 64)
		field(c, &m.QKey, 20, 0, 32)
		return c.p[96:]
	}
	field(c, &m.Local, 0, 0, 32)
	field(c, &m.Remote, 4, 0, 32)
	switch m.Kind {
	case MRA:
		field(c, &m.About, 8, 0, 2)
		field(c, &m.Timeout, 9, 0, 5)
	case REJ:
		m.walkREJ(c)
		return c.p[84:]
	case REP:
		m.walkREP(c)
		return c.p[36:]
	case DREQ:
		field(c, &m.QPN, 8, 0, 24)
	}
	return nil // rdma_cm gives the rest no private data
}

func (m *Message) walkREQ(c codec) {
	field(c, &m.Local, 0, 0, 32)
	field(c, &m.Service, 8, 0, 64)
	field(c, &m.GUID, 16, 0, 64)
	field(c, &m.QPN, 32, 0, 24)
	field(c, &m.ResponderResources, 35, 0, 8)
	field(c, &m.InitiatorDepth, 39, 0, 8)
	c.constant(responseTimeout, 43, 0, 5)
	field(c, &m.Transport, 43, 5, 2)
	c.flag(&m.FlowControl, 43, 7)
	field(c, &m.PSN, 44, 0, 24)
	c.constant(responseTimeout, 47, 0, 5)
	field(c, &m.RetryCount, 47, 5, 3)
	c.constant(defaultPKey, 48, 0, 16)
	field(c, &m.MTU, 50, 0, 4)
	field(c, &m.RNRRetryCount, 50, 5, 3)
	c.constant(maxRetries, 51, 0, 4)
	c.flag(&m.SRQ, 51, 4)
	c.constant(permissiveLID, 52, 0, 16)
	c.constant(permissiveLID, 54, 0, 16)
	c.address(&m.LocalGID, 56, 16)
	c.address(&m.RemoteGID, 72, 16)
	field(c, &m.TrafficClass, 92, 0, 8)
	c.constant(hopLimit, 93, 0, 8)
	field(c, &m.AckTimeout, 95, 0, 5)
}

func (m *Message) walkREP(c codec) {
	field(c, &m.QPN, 12, 0, 24)
	field(c, &m.PSN, 20, 0, 24)
	field(c, &m.ResponderResources, 24, 0, 8)
	field(c, &m.InitiatorDepth, 25, 0, 8)
	c.constant(ackDelay, 26, 0, 5)
	c.constant(noFailover, 26, 5, 2)
	c.flag(&m.FlowControl, 26, 7)
	field(c, &m.RNRRetryCount, 27, 0, 3)
	c.flag(&m.SRQ, 27, 3)
	field(c, &m.GUID, 28, 0, 64)
}

func (m *Message) walkREJ(c codec) {
	field(c, &m.About, 8, 0, 2)
	field(c, &m.Reason, 10, 0, 16)
	switch m.Reason { // the additional information, and its length
	case ReasonTimeout:
		c.constant(8, 9, 0, 7)
		field(c, &m.GUID, 12, 0, 64)
	case ReasonMTU:
		c.constant(1, 9, 0, 7)
		field(c, &m.MTU, 12, 0, 4)
	}
}

// walkAddresses moves the start of a request's private data, and returns the rest.
func (m *Message) walkAddresses(c codec) []byte {
	var version, family uint8
	source, port := m.Source.Addr(), m.Source.Port()
	switch {
	case !source.IsValid():
	case source.Unmap().Is4():
		family = 4
	default:
		family = 6
	}
	field(c, &version, 0, 0, 8)
	field(c, &family, 1, 0, 4)
	if version == 0 && (family == 4 || family == 6) {
		size := 16
		if family == 4 {
			size = 4
		}
		field(c, &port, 2, 0, 16)
		c.address(&source, 20-size, size)
		c.address(&m.Destination, 36-size, size)
		m.Source = netip.AddrPortFrom(source, port)
		if source.Is4() != (family == 4) || m.Destination.Is4() != (family == 4) {
			m.Source, m.Destination = netip.AddrPort{}, netip.Addr{}
		}
	}
	return c.p[ipHeaderSize:]
}
