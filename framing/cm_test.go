package framing

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzCMMessage(f *testing.F) {
	at := netip.MustParseAddrPort("192.0.2.1:7")
	seed, err := (&CMMessage{Type: CMRequest, Space: CMSpaceTCP, GID: at.Addr(), Source: at, Destination: at, PrivateData: []byte("hi")}).AppendBinary(nil)
	require.NoError(f, err)
	f.Add(seed)
	f.Add(seed[:len(seed)-1])
	f.Fuzz(func(t *testing.T, p []byte) {
		var m, again CMMessage
		if err := m.UnmarshalBinary(p); err != nil {
			require.ErrorIs(t, err, ErrMalformed)
			return
		}
		require.LessOrEqual(t, len(m.PrivateData), m.MaxPrivateData())
		encoded, err := m.AppendBinary(nil)
		require.NoError(t, err)
		require.NoError(t, again.UnmarshalBinary(encoded))
		require.Equal(t, m, again)
	})
}
