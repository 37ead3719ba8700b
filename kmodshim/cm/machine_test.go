package cm

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func opener(kind framing.CMType, space framing.CMSpace) framing.CMMessage {
	at := netip.MustParseAddrPort("192.0.2.1:1")
	return framing.CMMessage{Type: kind, Space: space, GID: at.Addr(), Source: at, Destination: at, PrivateData: []byte{byte(kind)}}
}

// side is a machine and its program.
type side struct {
	machine
	next      int  // how many of what its peer has said it has heard
	destroyed bool // its program has destroyed its ID
	lost      bool // it has given up on its peer
}

func (s *side) saw() (types []EventType) {
	for _, e := range s.events {
		types = append(types, e.Type)
	}
	return types
}

func (s *side) hasSaid(kind framing.CMType) bool {
	return slices.ContainsFunc(s.said, func(m framing.CMMessage) bool { return m.Type == kind })
}

func (s *side) hear(t *rapid.T, peer *side) {
	if s.next < len(peer.said) {
		require.NoError(t, s.receive(peer.said[s.next]), "an honest peer was refused")
		s.next++
	}
}

// call makes one of a program's calls, whether or not it suits the phase.
func (s *side) call(t *rapid.T) {
	if s.destroyed {
		return
	}
	before, err := s.machine, error(nil)
	calls := []string{"accept", "accept", "establish", "establish", "notify", "reject", "disconnect", "destroy"}
	switch rapid.SampledFrom(calls).Draw(t, "call") {
	case "accept":
		err = s.accept(opener(framing.CMReply, s.space))
	case "establish":
		err = s.establish()
	case "notify":
		err = s.notify()
	case "reject":
		err = s.reject(ReasonConsumer, nil)
	case "disconnect":
		s.disconnect()
	case "destroy":
		s.destroyed = true
		s.abandon()
	}
	if err != nil {
		require.Equal(t, before, s.machine, "a refused call changed something")
	}
}

// stories has every order in which a program may see events, each in full.
var stories = map[framing.CMSpace][][]EventType{
	framing.CMSpaceTCP: {
		{Rejected}, {Unreachable},
		{ConnectResponse, Rejected}, {ConnectResponse, Unreachable}, {ConnectResponse, Disconnected, TimewaitExit},
		{ConnectRequest, Rejected}, {ConnectRequest, Unreachable}, {ConnectRequest, Disconnected, TimewaitExit},
		{ConnectRequest, Established, Rejected}, {ConnectRequest, Established, Disconnected, TimewaitExit},
	},
	framing.CMSpaceUDP: {{Established}, {Unreachable}, {ConnectRequest, Unreachable}},
}

func (s *side) check(t *rapid.T) {
	saw := s.saw()
	require.True(t, slices.ContainsFunc(stories[s.space], func(story []EventType) bool {
		return len(saw) <= len(story) && slices.Equal(saw, story[:len(saw)])
	}), "events %v", saw)
	require.LessOrEqual(t, len(s.said), maxMessages)
	for _, msg := range s.said {
		require.NoError(t, sendable(msg))
	}
}

// Two honest ends, under any order of calls, deliveries and time limits.
func TestTwoMachines(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		request := opener(framing.CMRequest, rapid.SampledFrom([]framing.CMSpace{framing.CMSpaceTCP, framing.CMSpaceTCP, framing.CMSpaceUDP}).Draw(t, "space"))
		sides := [2]*side{{machine: newActive(request)}, {machine: newPassive(request)}}
		steps := []string{"call", "hear", "call", "hear"}
		if rapid.Bool().Draw(t, "may lose") {
			steps = append(steps, "lose")
		}
		for range rapid.IntRange(0, 40).Draw(t, "steps") {
			i := rapid.IntRange(0, 1).Draw(t, "side")
			s, peer := sides[i], sides[1-i]
			switch rapid.SampledFrom(steps).Draw(t, "step") {
			case "call":
				s.call(t)
			case "hear":
				s.hear(t, peer)
			case "lose":
				s.lost = true
				s.lose(rapid.SampledFrom([]error{ErrPeerGone, ErrSilent}).Draw(t, "cause"))
			}
			s.check(t)
			if !s.lookup() && slices.Contains(s.saw(), ConnectResponse) {
				require.Equal(t, peer.ours, s.theirs)
			}
		}

		// One program ends it. The other is told, with no time limit's help.
		i := rapid.IntRange(0, 1).Draw(t, "leaver")
		leaver, other := sides[i], sides[1-i]
		leaver.abandon()
		for range 2 * maxMessages {
			other.hear(t, leaver)
			leaver.hear(t, other)
		}
		for i, s := range sides {
			if peer := sides[1-i]; !peer.open() && (peer.lost || s.phase == lastSent) {
				s.lose(ErrPeerGone) // its carrier has delivered the last message
			}
		}
		for _, s := range sides {
			if s.phase == timewait {
				s.expire()
			}
			require.Equal(t, closed, s.phase)
			s.check(t)
		}
		if !other.destroyed && !other.hasSaid(framing.CMReject) && !other.lookup() {
			require.Contains(t, stories[other.space], other.saw(), "it never heard of the end")
		}
	})
}

// Whatever a peer says, the program sees events in an order that it knows, and nothing piles up.
func TestMachineAgainstAnyMessages(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		spaces := rapid.SampledFrom([]framing.CMSpace{framing.CMSpaceTCP, framing.CMSpaceTCP, framing.CMSpaceTCP, framing.CMSpaceUDP})
		request := opener(framing.CMRequest, spaces.Draw(t, "space"))
		s := &side{machine: newActive(request)}
		if rapid.Bool().Draw(t, "passive") {
			s.machine = newPassive(request)
		}
		for range 20 {
			if rapid.Bool().Draw(t, "call") {
				s.call(t)
			} else {
				kind := framing.CMType(rapid.IntRange(int(framing.CMRequest), int(framing.CMDisconnect)).Draw(t, "type"))
				if err := s.receive(opener(kind, spaces.Draw(t, "its space"))); err != nil {
					s.lose(err)
					require.False(t, s.open())
				}
			}
			s.check(t)
		}
	})
}
