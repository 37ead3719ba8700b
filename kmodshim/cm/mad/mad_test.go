package mad_test

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
)

func request(source, destination string) mad.Message {
	from, to := netip.MustParseAddrPort(source), netip.MustParseAddr(destination)
	return mad.Message{
		Kind: mad.REQ, TID: 0x0102030405060708, Local: 0x11223344, Service: mad.ServiceOf(6, 7174), GUID: 0xa1a2a3a4a5a6a7a8, QPN: 0xb1b2b3, PSN: 0xc1c2c3,
		ResponderResources: 3, InitiatorDepth: 4, RetryCount: 5, RNRRetryCount: 6, SRQ: true, FlowControl: true, MTU: 3, TrafficClass: 0x68, AckTimeout: 17,
		LocalGID: from.Addr(), RemoteGID: to, Source: from, Destination: to, Private: append([]byte("hello"), make([]byte, 51)...),
	}
}

// The bytes are worked out from the specification's table for REQ, and its annex A11.
func TestRequestLayout(t *testing.T) {
	p := request("192.0.2.1:258", "192.0.2.2").Append(nil)
	for at, want := range map[int]string{
		0:        "01070203" + "00000000" + "0102030405060708" + "0010",
		24:       "11223344" + "00000000" + "0000000001061c06" + "a1a2a3a4a5a6a7a8",
		24 + 32:  "b1b2b303" + "00000004" + "000000a1" + "c1c2c3a5" + "ffff36f8" + "ffffffff" + "00000000000000000000ffffc0000201",
		24 + 92:  "68400088",
		24 + 140: "00400102" + "000000000000000000000000c0000201" + "000000000000000000000000c0000202" + "68656c6c6f",
	} {
		require.Equal(t, want, hex.EncodeToString(p[at:at+len(want)/2]), "at %d", at)
	}
}

func TestRequestsSurvive(t *testing.T) {
	for _, m := range []mad.Message{request("192.0.2.1:258", "192.0.2.2"), request("[2001:db8::1]:9", "2001:db8::2")} {
		got, err := mad.Parse(m.Append(nil))
		require.NoError(t, err)
		require.Equal(t, m, got)
	}
}

func TestPrivateDataHasRDMACMsSizes(t *testing.T) {
	for kind, size := range map[mad.Kind]int{mad.REQ: 56, mad.REP: 196, mad.REJ: 148, mad.SIDRREQ: 180, mad.SIDRREP: 136} {
		m, err := mad.Parse(mad.Message{Kind: kind}.Append(nil))
		require.NoError(t, err)
		require.Len(t, m.Private, size)
	}
}

// A request is parsed, encoded and parsed again on its way to a listener.
func FuzzParse(f *testing.F) {
	for kind := mad.REQ - 1; kind <= mad.SIDRREP+1; kind++ {
		m := request("[2001:db8::1]:9", "2001:db8::2")
		m.Kind, m.Reason = kind, mad.ReasonMTU
		f.Add(m.Append(nil))
		f.Add(m.Append(nil)[:100])
	}
	f.Fuzz(func(t *testing.T, p []byte) {
		m, err := mad.Parse(p)
		if err != nil {
			return
		}
		require.Equal(t, m.Source.IsValid(), m.Destination.IsValid())
		again, err := mad.Parse(m.Append(nil))
		require.NoError(t, err)
		require.Equal(t, m, again)
	})
}
