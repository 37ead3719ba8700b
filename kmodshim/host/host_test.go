package host

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

func loopback(t *testing.T, name, value string) (*Host, error) {
	t.Helper()
	s := settings.Default()
	s.Addr = "127.0.0.1"
	require.NoError(t, s.Set(name, value))
	return New(s)
}

func TestPortsAreSplit(t *testing.T) {
	for ports, want := range map[string]struct {
		slots int
		cm    string
	}{
		"24000-26047": {1024, "25024-26047"},
		"65534-65535": {1, "65535-65535"},
		"3000-3004":   {2, "3002-3004"},
		"2000-65535":  {1024, "3024-65535"},
	} {
		h, err := loopback(t, "ports", ports)
		require.NoError(t, err)
		assert.Equal(t, want.slots, h.Slots(), ports)
		assert.Equal(t, want.cm, h.CMPorts().String(), ports)
	}
}

func TestErrorsNameTheSetting(t *testing.T) {
	for name, value := range map[string]string{
		"TCPVERBS_ADDR":     "nosuchif0",
		"TCPVERBS_CC":       "nosuchcc",
		"TCPVERBS_KEY_FILE": filepath.Join(t.TempDir(), "absent"),
	} {
		_, err := loopback(t, name, value)
		require.ErrorContains(t, err, name)
		assert.ErrorContains(t, err, value)
	}
}
