package provider

import (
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
		{}, WithAddr("::1"), WithPorts(10, 19), WithIO("epoll"), WithTimeout(1500 * time.Microsecond), WithLog("debug"),
		WithKeyFile("/key"), WithCongestionControl("reno"), WithRate(1e9), WithRate(12345), WithMultipath(true),
	})
	require.NoError(t, err)
	assert.Equal(t, settings.Settings{
		Addr: "::1", Ports: settings.PortRange{First: 10, Last: 19}, IO: settings.IOEpoll, Timeout: 1500 * time.Microsecond,
		Log: diag.Debug, KeyFile: "/key", CC: "reno", Rate: 12345, Multipath: true,
	}, s)
}

func TestBadOptionIsNamed(t *testing.T) {
	_, err := resolve([]Option{WithPorts(9, 8)})
	assert.ErrorContains(t, err, `option ports="9-8"`)
}
