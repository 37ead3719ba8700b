package provider

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

func TestOptionsOverrideTheEnvironment(t *testing.T) {
	t.Setenv("TCPVERBS_IO", "uring")
	t.Setenv("TCPVERBS_KEY_FILE", "/from/environment")
	s, err := resolve(nil)
	require.NoError(t, err)
	assert.Equal(t, "/from/environment", s.KeyFile)

	s, err = resolve([]Option{
		{}, WithAddr("::1"), WithPorts(10, 19), WithIO("epoll"), WithLocal(" SHM"), WithTimeout(1500 * time.Microsecond), WithLog("debug"),
		WithKeyFile("/key"), WithCongestionControl("reno"), WithRate(1e9), WithRate(12345), WithMultipath(true), WithLanes(3),
		WithAllow("10.0.0.0/8", "::1"),
	})
	require.NoError(t, err)
	assert.Equal(t, settings.Settings{
		Addr: "::1", Ports: settings.PortRange{First: 10, Last: 19}, IO: settings.IOEpoll, Local: settings.LocalShared, Timeout: 1500 * time.Microsecond,
		Log: diag.Debug, KeyFile: "/key", CC: "reno", Rate: 12345, Multipath: true, Lanes: 3, Wire: settings.WireTCP, GPUStaging: 64 << 20,
		Allow: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("::1/128")},
	}, s)
}

func TestBadOptionIsNamed(t *testing.T) {
	_, err := resolve([]Option{WithPorts(9, 8)})
	assert.ErrorContains(t, err, `option ports="9-8"`)
}

func TestAnEmptyKeyFileNeverGivesPlainText(t *testing.T) {
	t.Setenv("TCPVERBS_KEY_FILE", "/from/environment")
	_, err := resolve([]Option{WithKeyFile("")})
	assert.ErrorContains(t, err, `option key-file=""`)

	t.Setenv("TCPVERBS_KEY_FILE", "")
	_, err = resolve(nil)
	assert.ErrorContains(t, err, `TCPVERBS_KEY_FILE=""`)
	s, err := resolve([]Option{WithKeyFile("/key")})
	require.NoError(t, err)
	assert.Equal(t, "/key", s.KeyFile)
}
