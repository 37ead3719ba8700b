package host

import (
	"bytes"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestWhoIsAdmitted(t *testing.T) {
	testenv.NeedNamespaces(t) // so that nothing is on-link
	const (
		always  = "127.0.0.1 127.9.9.9 ::1 "
		private = "10.1.2.3 172.31.255.255 192.168.0.1 100.64.0.0 100.127.255.255 169.254.1.1 fd00::1 fe80::1%eth0 ::ffff:10.0.0.1 "
		listed  = "203.0.113.9 2001:db8:1::9 "
		public  = "100.63.255.255 100.128.0.0 172.32.0.0 203.0.114.1 2001:db8:2::9 ::ffff:198.51.100.1 "
		list    = "203.0.113.0/24,2001:db8:1::/48"
	)
	key, err := secure.Generate()
	require.NoError(t, err)
	for _, c := range []struct {
		allow   string
		key     *secure.Key
		in, out string
	}{
		{"", nil, always + private, listed + public},
		{"", key, always + private + listed + public, ""},
		{list, nil, always + listed, private + public},
		{list, key, always + listed, private + public},
	} {
		h, err := loopback(t, "allow", c.allow)
		require.NoError(t, err)
		h.Key, h.Log = c.key, nil
		for want, addrs := range map[bool]string{true: c.in, false: c.out} {
			for addr := range strings.FieldsSeq(addrs) {
				assert.Equal(t, want, h.Admit(netip.MustParseAddr(addr)), "%s, with allow=%q and key=%t", addr, c.allow, c.key != nil)
			}
		}
	}
}

func TestStrangersAreLoggedOnceInBoundedMemory(t *testing.T) {
	h, err := loopback(t, "allow", "10.0.0.0/8")
	require.NoError(t, err)
	var log bytes.Buffer
	h.Log = diag.NewTo(&log, diag.Warn)
	stranger := netip.MustParseAddr("2001:db8:9::1")
	for range 3 {
		assert.False(t, h.Admit(stranger))
	}
	assert.Equal(t, 1, strings.Count(log.String(), "refused 2001:db8:9::1"))

	for range 10 * maxReported {
		stranger = stranger.Next()
		h.Admit(stranger)
	}
	assert.LessOrEqual(t, len(h.gate.reported.newer)+len(h.gate.reported.older), 2*maxReported)
}
