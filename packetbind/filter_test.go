package packetbind_test

import (
	"bytes"
	"encoding/binary"
	"net"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/ethernet"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/packetbind"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// seen is a frame's headers, read in the plainest way. One that it lacks is nil.
type seen struct {
	eth      verbs.EthFields
	tagged   bool
	ipv4     *verbs.IPv4Fields
	ipv6     *verbs.IPv6Fields
	tcp, udp *verbs.Ports
}

func see(p []byte) (s seen) {
	be := binary.BigEndian
	s.eth, p = verbs.EthFields{Dst: [6]byte(p), Src: [6]byte(p[6:]), EtherType: be.Uint16(p[12:])}, p[14:]
	s.tagged = s.eth.EtherType == 0x8100 || s.eth.EtherType == 0x88A8
	if s.tagged {
		s.eth.VLAN, s.eth.EtherType, p = be.Uint16(p), be.Uint16(p[2:]), p[4:]
	}
	var protocol byte
	if s.eth.EtherType == 0x0800 && len(p) >= 20 && p[0]>>4 == 4 && p[0]&15 >= 5 {
		s.ipv4 = &verbs.IPv4Fields{Src: [4]byte(p[12:]), Dst: [4]byte(p[16:]), Protocol: p[9], TOS: p[1], TTL: p[8], Flags: p[6] >> 5}
		if be.Uint16(p[6:])<<3 == 0 {
			protocol, p = p[9], p[min(len(p), 4*int(p[0]&15)):]
		}
	} else if s.eth.EtherType == 0x86DD && len(p) >= 40 && p[0]>>4 == 6 {
		s.ipv6 = &verbs.IPv6Fields{
			Src: [16]byte(p[8:]), Dst: [16]byte(p[24:]), FlowLabel: be.Uint32(p) << 12 >> 12, NextHeader: p[6], TrafficClass: byte(be.Uint16(p) >> 4), HopLimit: p[7],
		}
		protocol, p = p[6], p[40:]
	}
	if len(p) >= 4 && protocol == 6 {
		s.tcp = &verbs.Ports{Src: be.Uint16(p), Dst: be.Uint16(p[2:])}
	} else if len(p) >= 4 && protocol == 17 {
		s.udp = &verbs.Ports{Src: be.Uint16(p), Dst: be.Uint16(p[2:])}
	}
	return s
}

func flat(fields any) []byte {
	p, _ := binary.Append(nil, binary.BigEndian, fields)
	return p
}

func fits[T any](spec *verbs.Masked[T], got *T) bool {
	if spec == nil || got == nil {
		return spec == nil
	}
	value, have := flat(spec.Value), flat(*got)
	for i, mask := range flat(spec.Mask) {
		if (value[i]^have[i])&mask != 0 {
			return false
		}
	}
	return true
}

func matches(f verbs.Flow, s seen) bool {
	return fits(f.Eth, &s.eth) && (f.Eth == nil || f.Eth.Mask.VLAN == 0 || s.tagged) && fits(f.IPv4, s.ipv4) && fits(f.IPv6, s.ipv6) && fits(f.TCP, s.tcp) && fits(f.UDP, s.udp)
}

// drawFrame makes random bytes that are likely to parse as far as they go.
func drawFrame(t *rapid.T) []byte {
	pick := func(choices ...string) []byte { return []byte(rapid.SampledFrom(choices).Draw(t, "choice")) }
	noise := func(n int) []byte {
		return rapid.SliceOfN(rapid.SampledFrom([]byte{0, 1, 0x80, 0xFF}), n, n).Draw(t, "noise")
	}
	protocol := pick("\x06", "\x11", "\x01")
	network := slices.Concat(pick("\x08\x00\x45", "\x08\x00\x45", "\x08\x00\x46", "\x08\x00\x44", "\x08\x06\x45"), noise(5), pick("\x00\x00", "\x40\x00", "\x20\x00", "\x00\x01"), noise(1), protocol)
	if rapid.Bool().Draw(t, "IPv6") {
		network = slices.Concat(pick("\x86\xDD\x60", "\x86\xDD\x6F", "\x86\xDD\x45"), noise(5), protocol)
	}
	frame := slices.Concat(noise(12), pick("", "", "\x81\x00\x20\x05", "\x88\xA8\x00\x00", "\x81\x00\x00\x01\x81\x00\x00\x02"), network, noise(45))
	return frame[:len(frame)-rapid.SampledFrom([]int{0, 0, 0, 9, 12, 13, 31, 32, 36, 45}).Draw(t, "cut")]
}

// drawSpec makes one that is near a header, or nil.
func drawSpec[T any](t *rapid.T, near *T) *verbs.Masked[T] {
	if near == nil || rapid.IntRange(0, 2).Draw(t, "absent") == 0 {
		return nil
	}
	spec, size := &verbs.Masked[T]{Value: *near}, binary.Size(near)
	_, _ = binary.Decode(rapid.SliceOfN(rapid.SampledFrom([]byte{0, 0, 0, 0xFF, 0x0F}), size, size).Draw(t, "mask"), binary.BigEndian, &spec.Mask)
	return spec
}

func open(t *testing.T, h *testenv.Host, name string) (l *packetbind.Link) {
	require.NoError(t, h.Do(func() error {
		iface, err := net.InterfaceByName(name)
		if err == nil {
			l, err = packetbind.Open(iface.Index)
		}
		return err
	}))
	t.Cleanup(l.Abort)
	return l
}

// TestRulesAgreeWithAPlainMatcher sends frames past the kernel's filters, both as they leave and as they arrive.
func TestRulesAgreeWithAPlainMatcher(t *testing.T) { checkRules(t, oneHost(t), true) }

// The default was 20,480 before Linux 6.9.
func TestRulesHoldWithLittleRoomForFilters(t *testing.T) {
	for _, room := range []string{"20480", "10240", "2048"} {
		t.Run(room, func(t *testing.T) {
			h := oneHost(t)
			if h.Start(h.Command("test", "-w", "/proc/sys/net/core/optmem_max")).Wait() != 0 {
				testenv.Skip(t, "this kernel has one net.core.optmem_max for all namespaces")
			}
			h.Sysctl("net.core.optmem_max", room)
			checkRules(t, h, false)
		})
	}
}

func oneHost(t *testing.T) *testenv.Host { return testenv.NewNetwork(t, 1, testenv.Options{}).Hosts[0] }

// checkRules requires the frames that match, and if exact no others, unless there are many rules.
func checkRules(t *testing.T, h *testenv.Host, exact bool) {
	h.Sysctl("net.ipv6.conf.default.disable_ipv6", "1")
	h.RunInput("link add near up type veth peer far\nlink set far up\n", "ip", "-batch", "-")
	sender, watchers := open(t, h, "near"), []*packetbind.Link{open(t, h, "near"), open(t, h, "far")}
	last, buffer := slices.Repeat([]byte{0x42}, 60), make([]byte, 64<<10)
	isLast := verbs.Flow{Eth: &verbs.Masked[verbs.EthFields]{Value: see(last).eth, Mask: verbs.EthFields{Dst: [6]byte{0xFF}}}}
	send := func(frame []byte) { sender.Send(ethernet.EndRecord(append(ethernet.BeginRecord(nil), frame...), 0)) }
	testenv.Eventually(t, "the link to come up", func() bool {
		return len(regexp.MustCompile(`(near|far)@\w+ +UP `).FindAllString(h.Run("ip", "-br", "link"), -1)) == 2
	})

	rapid.Check(t, func(rt *rapid.T) {
		sent, flows := rapid.SliceOfN(rapid.Custom(drawFrame), 12, 12).Draw(rt, "frames"), []verbs.Flow{isLast}
		for range rapid.SampledFrom([]int{1, 2, 5, 40}).Draw(rt, "rules") {
			s := see(rapid.SampledFrom(sent).Draw(rt, "model"))
			flows = append(flows, verbs.Flow{Eth: drawSpec(rt, &s.eth), IPv4: drawSpec(rt, s.ipv4), IPv6: drawSpec(rt, s.ipv6), TCP: drawSpec(rt, s.tcp), UDP: drawSpec(rt, s.udp)})
		}
		var cover ethernet.Cover
		receiver := ethernet.Receiver{Table: new(ethernet.Table)}
		for _, f := range flows {
			rule, err := ethernet.NewRule(&f, nil)
			require.NoError(rt, err)
			cover = cover.With(rule.Match)
			receiver.Table.Add(rule, &receiver)
			for _, l := range watchers {
				require.NoError(rt, l.Filter(cover, false))
			}
		}
		var want [][]byte
		for _, frame := range append(sent, last) {
			var headers ethernet.Headers
			headers.Parse(frame)
			_, gets := receiver.Steer(&headers.Key)
			require.Equal(rt, slices.ContainsFunc(flows, func(f verbs.Flow) bool { return matches(f, see(frame)) }), gets, "%x", frame)
			send(frame)
			if gets {
				want = append(want, frame)
			}
		}
		var got [2][][]byte
		for i, l := range watchers {
			testenv.Eventually(t, "the last frame", func() bool {
				n, _ := l.Receive(buffer)
				for b := slices.Clone(buffer[:n]); len(b) > 0; b = b[ethernet.RecordLength(b):] {
					got[i] = append(got[i], b[ethernet.RecordSize:ethernet.RecordLength(b)])
				}
				return slices.ContainsFunc(got[i], func(frame []byte) bool { return bytes.Equal(frame, last) })
			})
		}
		for _, got := range got {
			require.Subset(rt, got, want)
			if exact && len(flows) <= ethernet.MaxCover {
				require.Len(rt, got, len(want))
			}
		}
	})
}
