package gsi

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/framing"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/mad"
)

const testPatience = 10 * time.Minute

func testRequest(space framing.CMSpace) framing.CMMessage {
	return framing.CMMessage{
		Type: framing.CMRequest, Space: space, QPN: 7, PSN: 70, PrivateData: []byte("request"),
		Source: netip.MustParseAddrPort("192.0.2.1:1"), Destination: netip.MustParseAddrPort("192.0.2.2:2"),
	}
}

func testDial(space framing.CMSpace) *exchange {
	r := testRequest(space)
	return dial(100, 1, r, r.Source.Addr(), r.Destination.Addr(), testPatience)
}

// end is an exchange, and a program that says its next line at a random time after hearing enough.
type end struct {
	x     *exchange
	lines []line
	heard []framing.CMMessage
	due   time.Duration
}

type line struct {
	after int // messages heard
	kind  framing.CMType
}

type flight struct {
	to     int
	at     time.Duration
	packet []byte
}

// simulate runs two ends over a network that loses, repeats and reorders, until nothing is left to happen.
func simulate(t *testing.T, seed uint64, space framing.CMSpace, lines [2][]line) (heard [2][]framing.CMMessage) {
	random := rand.New(rand.NewPCG(seed, 0))
	loss, delay := random.Float64()/2, time.Duration(1+random.Int64N(int64(time.Second)))
	ends := [2]*end{{x: testDial(space), lines: lines[0]}, {lines: lines[1]}}
	var air []flight
	const tick = firstPause / 2
	for now, busy := time.Duration(0), true; busy; now += tick {
		require.Less(t, now, testPatience, "seed %d never ends", seed)
		busy = false
		random.Shuffle(len(air), func(i, j int) { air[i], air[j] = air[j], air[i] })
		air = slices.DeleteFunc(air, func(f flight) bool {
			if f.at <= now {
				ends[f.to].take(t, f.packet)
			}
			return f.at <= now
		})
		for i, e := range ends {
			if e.x == nil {
				continue
			}
			e.heard, e.x.heard = append(e.heard, e.x.heard...), nil
			ready := len(e.lines) > 0 && len(e.heard) >= e.lines[0].after
			if ready && random.IntN(8) == 0 {
				e.x.say(framing.CMMessage{Type: e.lines[0].kind, QPN: 8, PSN: 80, Reason: cm.ReasonConsumer, PrivateData: []byte("answer")})
				e.lines = e.lines[1:]
			}
			if !e.x.waiting() {
				e.due = 0
			} else if e.due == 0 {
				e.due = now + e.x.pause
			} else if now >= e.due {
				e.x.resend()
				e.due = 0
			}
			require.NoError(t, e.x.lost, "seed %d", seed)
			for _, m := range e.x.out {
				for range 1 + random.IntN(2)*random.IntN(2) {
					if random.Float64() >= loss {
						air = append(air, flight{1 - i, now + time.Duration(random.Int64N(int64(delay))), m.Append(nil)})
					}
				}
			}
			e.x.out = nil
			busy = busy || ready || e.x.waiting() || len(air) > 0
		}
	}
	return [2][]framing.CMMessage{ends[0].heard, ends[1].heard}
}

func (e *end) take(t *testing.T, packet []byte) {
	m, err := mad.Parse(packet)
	require.NoError(t, err)
	switch {
	case e.x != nil:
		e.x.receive(m)
	case m.IsRequest():
		e.x = answer(200, 2, m, testPatience)
		e.x.hear(framing.CMRequest, m)
	}
}

func TestEachMessageIsHeardOnceAndInOrder(t *testing.T) {
	const request, reply, ready, reject, disconnect = framing.CMRequest, framing.CMReply, framing.CMReady, framing.CMReject, framing.CMDisconnect
	type kinds = []framing.CMType
	whole := [2]kinds{{reply, disconnect}, {request, ready, disconnect}}
	for name, c := range map[string]struct {
		lookup bool
		lines  [2][]line
		want   [2]kinds
	}{
		"connect":        {lines: [2][]line{{{1, ready}}, {{1, reply}}}, want: [2]kinds{{reply}, {request, ready}}},
		"client leaves":  {lines: [2][]line{{{1, ready}, {1, disconnect}}, {{1, reply}, {3, disconnect}}}, want: whole},
		"server leaves":  {lines: [2][]line{{{1, ready}, {2, disconnect}}, {{1, reply}, {2, disconnect}}}, want: whole},
		"both leave":     {lines: [2][]line{{{1, ready}, {1, disconnect}}, {{1, reply}, {2, disconnect}}}, want: whole},
		"leaves at once": {lines: [2][]line{{{2, disconnect}}, {{1, reply}, {1, disconnect}}}, want: [2]kinds{{reply, disconnect}, {request, disconnect}}},
		"server rejects": {lines: [2][]line{nil, {{1, reject}}}, want: [2]kinds{{reject}, {request}}},
		"client rejects": {lines: [2][]line{{{1, reject}}, {{1, reply}}}, want: [2]kinds{{reply}, {request, reject}}},
		"lookup":         {lookup: true, lines: [2][]line{nil, {{1, reply}}}, want: [2]kinds{{reply}, {request}}},
		"lookup refused": {lookup: true, lines: [2][]line{nil, {{1, reject}}}, want: [2]kinds{{reject}, {request}}},
	} {
		t.Run(name, func(t *testing.T) {
			space := framing.CMSpaceTCP
			if c.lookup {
				space = framing.CMSpaceUDP
			}
			for seed := range uint64(300) {
				var got [2]kinds
				for side, heard := range simulate(t, seed, space, c.lines) {
					for _, msg := range heard {
						got[side] = append(got[side], msg.Type)
						want := map[framing.CMType]string{request: "request", reply: "answer", reject: "answer"}[msg.Type]
						require.Equal(t, want, string(bytes.TrimRight(msg.PrivateData, "\x00")), "seed %d", seed)
					}
				}
				require.Equal(t, c.want, got, "seed %d", seed)
			}
		})
	}
}

func TestAbandonedRequestIsRejectedThoughTheREJIsLost(t *testing.T) {
	client := testDial(framing.CMSpaceTCP)
	server := answer(200, 2, client.out[0], testPatience)
	client.leave()
	client.out = nil
	server.say(framing.CMMessage{Type: framing.CMReply})
	client.receive(server.out[0])
	server.receive(client.out[0])
	require.Len(t, server.heard, 1)
	require.EqualValues(t, cm.ReasonTimeout, server.heard[0].Reason)
}

func silence(x *exchange) (waited time.Duration) {
	for x.waiting() {
		waited += x.pause
		x.resend()
	}
	return waited
}

func TestSilenceEndsARequestAndAnMRAPutsThatOff(t *testing.T) {
	x := testDial(framing.CMSpaceTCP)
	require.InDelta(t, testPatience, silence(x), float64(lastPause))
	require.ErrorIs(t, x.lost, cm.ErrSilent)

	x = testDial(framing.CMSpaceTCP)
	x.receive(mad.Message{Kind: mad.MRA, Timeout: 24})
	require.InDelta(t, testPatience+68719*time.Millisecond, silence(x), float64(lastPause))
}

func TestRequestTakesThePeersSmallerMTU(t *testing.T) {
	x := testDial(framing.CMSpaceTCP)
	for range 2 {
		x.receive(mad.Message{Kind: mad.REJ, Reason: mad.ReasonMTU, MTU: 3})
	}
	require.Len(t, x.out, 2)
	require.EqualValues(t, 3, x.out[1].MTU)
	x.receive(mad.Message{Kind: mad.REP, Local: 200})
	require.EqualValues(t, 3, x.heard[0].PathMTU)
}

func TestAnswersToALateCopyLeaveTheConnectionAlone(t *testing.T) {
	x := testDial(framing.CMSpaceTCP)
	x.receive(mad.Message{Kind: mad.REP, Local: 200})
	x.out = nil
	x.receive(refusal(x.request, mad.ReasonNoService))
	x.receive(mad.Message{Kind: mad.REP, Local: 201, Remote: 100})
	require.Len(t, x.heard, 1)
	require.Equal(t, []mad.Message{{Kind: mad.REJ, Local: 100, Remote: 201, About: mad.AboutREP, Reason: mad.ReasonStale}}, x.out)
}

// FuzzExchange gives each end any MADs, at any point of its program.
func FuzzExchange(f *testing.F) {
	f.Add([]byte{3, 9, 4, 5, 10, 6, 2, 11})
	f.Add([]byte{0, 12, 1, 11, 5, 5, 9, 10, 4})
	f.Fuzz(func(t *testing.T, script []byte) {
		client := testDial(framing.CMSpaceTCP)
		for _, x := range []*exchange{client, answer(200, 2, client.request, testPatience)} {
			for _, b := range script {
				switch n := b % 13; {
				case n <= 8:
					x.receive(mad.Message{Kind: mad.REQ + mad.Kind(n), Local: x.remote + uint32(b>>7), Reason: uint16(b / 13), Timeout: b % 32})
				case n == 9:
					x.say(framing.CMMessage{Type: framing.CMReady})
				case n == 10:
					x.leave()
				case n == 11 && x.waiting():
					x.resend()
				case n == 12 && x.step == gotRequest:
					x.say(framing.CMMessage{Type: framing.CMReply})
				}
			}
			require.LessOrEqual(t, len(x.heard), 2)
			require.LessOrEqual(t, len(x.out), 1+2*len(script))
		}
	})
}
