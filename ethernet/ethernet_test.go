package ethernet_test

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/testenv/frames"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func between(src, dst string) frames.Frame {
	return frames.Frame{Src: netip.MustParseAddrPort(src), Dst: netip.MustParseAddrPort(dst)}
}

func parse(frame []byte) *ethernet.Headers {
	h := new(ethernet.Headers)
	h.Parse(frame)
	return h
}

// The vectors are Microsoft's, from "Verifying the RSS Hash Calculation".
func TestToeplitz(t *testing.T) {
	key, _ := hex.DecodeString("6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa")
	addresses := ethernet.NewHasher(verbs.RxHash{Key: [40]byte(key), Fields: verbs.HashSrcIPv4 | verbs.HashDstIPv4 | verbs.HashSrcIPv6 | verbs.HashDstIPv6})
	all := ethernet.NewHasher(verbs.RxHash{Key: [40]byte(key), Fields: verbs.HashAll})
	for _, v := range []struct {
		src, dst      string
		plain, ported uint32
	}{
		{"66.9.149.187:2794", "161.142.100.80:1766", 0x323e8fc2, 0x51ccc178},
		{"199.92.111.2:14230", "65.69.140.83:4739", 0xd718262a, 0xc626b0ea},
		{"24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0a5de, 0x5c2b394a},
		{"38.27.205.30:48228", "209.142.163.6:2217", 0x82989176, 0xafc7327f},
		{"153.39.163.191:44251", "202.188.127.2:1303", 0x5d1809c5, 0x10e828a2},
		{"[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc18cd5, 0x40207d3d},
		{"[3ffe:501:8::260:97ff:fe40:efab]:14230", "[ff02::1]:4739", 0x0f0c461c, 0xdde51bbf},
		{"[3ffe:1900:4545:3:200:f8ff:fe21:67cf]:44251", "[fe80::200:f8ff:fe21:67cf]:38024", 0x4b61e985, 0x02d1feef},
	} {
		for _, tcp := range []bool{true, false} {
			f := between(v.src, v.dst)
			f.TCP = tcp
			k := &parse(f.Bytes()).Key
			assert.Equal(t, [2]uint32{v.plain, v.ported}, [2]uint32{addresses.Sum(k), all.Sum(k)}, v.src)
		}
	}
}

func TestPriorities(t *testing.T) {
	udp, multicast := &verbs.Masked[verbs.Ports]{}, between("10.0.0.1:1", "10.0.0.2:2")
	multicast.DstMAC[0] = 1
	for name, c := range map[string]struct {
		flows []verbs.Flow
		get   []int
	}{
		"the lowest number wins":     {[]verbs.Flow{{Priority: 2}, {Priority: 1, UDP: udp}, {TCP: udp}}, []int{1}},
		"equals share":               {[]verbs.Flow{{Priority: 1}, {Priority: 1, UDP: udp}}, []int{0, 1}},
		"a copy goes on":             {[]verbs.Flow{{DontTrap: true}, {Priority: 1}, {Priority: 2, DontTrap: true}}, []int{0, 1}},
		"defaults take what is left": {[]verbs.Flow{{DontTrap: true}, {Type: verbs.FlowAllDefault}, {Type: verbs.FlowMcDefault}}, []int{0, 1, 2}},
		"and nothing else":           {[]verbs.Flow{{Priority: 65535}, {Type: verbs.FlowAllDefault}, {Type: verbs.FlowSniffer}}, []int{0, 2}},
		"a drop spares only copies":  {[]verbs.Flow{{Priority: 1, Drop: true}, {Priority: 1}, {Priority: 2}, {DontTrap: true}, {Type: verbs.FlowSniffer}}, []int{3, 4}},
	} {
		table, receivers := new(ethernet.Table), make([]ethernet.Receiver, len(c.flows))
		for i, f := range c.flows {
			f.Tag, receivers[i].Table = uint32(i), table
			rule, err := ethernet.NewRule(&f, nil)
			require.NoError(t, err)
			table.Add(rule, &receivers[i])
		}
		var got []int
		for i := range receivers {
			if tag, gets := receivers[i].Steer(&parse(multicast.Bytes()).Key); gets {
				got = append(got, int(tag))
			}
		}
		assert.Equal(t, c.get, got, name)
	}
}

func records(b []byte) (list [][]byte) {
	for ; len(b) > 0; b = b[ethernet.RecordLength(b):] {
		list = append(list, b[ethernet.RecordSize:ethernet.RecordLength(b)])
	}
	return list
}

func TestChecksumsAreGopackets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := rapid.SampledFrom([]frames.Frame{between("10.0.0.1:1", "10.0.0.2:2"), between("[fd00::1]:1", "[fd00::2]:2")}).Draw(t, "addresses")
		f.TCP, f.VLAN, f.Payload = rapid.Bool().Draw(t, "TCP"), rapid.Uint16Max(1).Draw(t, "VLAN"), rapid.SliceOfN(rapid.Byte(), 1, 99).Draw(t, "payload")
		want := f.Bytes()
		require.True(t, parse(want).Verify(want))

		frame, packet := slices.Clone(want), frames.Decode(want)
		at := len(f.Payload)
		for _, layer := range packet.Layers() {
			at += len(layer.LayerContents())
			if layer == packet.TransportLayer() {
				break
			}
		}
		frame[at-1] ^= rapid.ByteMin(1).Draw(t, "damage")
		require.False(t, parse(frame).Verify(frame))
		f.Payload[len(f.Payload)-1] = frame[at-1]
		out, ok := (&ethernet.Arrival{Offload: parse(frame).Seal(frame), Frame: frame}).AppendTo(nil)
		require.True(t, ok)
		assert.Equal(t, [][]byte{f.Bytes()}, records(out))
	})
}

// FuzzArrival checks that no frame, whatever is said of it, does more than get dropped.
func FuzzArrival(f *testing.F) {
	tcp := between("10.0.0.1:1", "10.0.0.2:2")
	tcp.TCP, tcp.Payload = true, make([]byte, 100)
	f.Add(tcp.Bytes(), uint8(1), uint8(1), uint16(30), uint16(34), uint16(16))
	f.Add(between("[fd00::1]:1", "[fd00::2]:2").Bytes(), uint8(1), uint8(0), uint16(0), uint16(54), uint16(6))
	hasher := ethernet.NewHasher(verbs.RxHash{Fields: verbs.HashAll})
	f.Fuzz(func(t *testing.T, frame []byte, flags, kind uint8, size, start, offset uint16) {
		a := ethernet.Arrival{Frame: slices.Clone(frame), Tagged: flags&2 != 0,
			Offload: ethernet.Offload{Flags: flags, Segmentation: kind, SegmentSize: size, ChecksumStart: start, ChecksumOffset: offset}}
		out, ok := a.AppendTo(nil)
		require.Equal(t, ok, len(out) > 0)
		for _, frame := range records(out) {
			h := parse(frame)
			hasher.Sum(&h.Key)
			h.Verify(frame)
			h.Seal(frame)
			_, _ = h.Segmented(frame, int(start), int(size))
		}
	})
}
