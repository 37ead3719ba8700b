package provider_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/internal/testenv/pair"
	"github.com/tcpverbs/tcpverbs/provider"
	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestACleanCloseIsEOFAfterTheLastMessage(t *testing.T) {
	onWires(t, pair.Config{}, func(t *testing.T, c pair.Config) {
		ctx := pair.Context(t)
		a, b := callers(t, c, provider.ConnAttr{Blocking: provider.BlockingAttr{Receives: 2}})
		require.NoError(t, errors.Join(a.Send(ctx, []byte("1")), a.Send(ctx, []byte("22"))))
		sends := inBackground(3, func() error { return b.Send(ctx, nil) }) // one too many
		testenv.Eventually(t, "a send to wait", func() bool { return b.Stats().RNRWaits > 0 })
		assert.NoError(t, b.Cause())
		require.NoError(t, a.Close())
		<-b.Done()

		buf := make([]byte, 2)
		assert.Equal(t, []any{1, 2, io.EOF, io.EOF}, []any{must(b.Recv(ctx, buf)), must(b.Recv(ctx, buf)), second(b.Recv(ctx, buf)), second(b.Recv(ctx, buf))})
		assert.Equal(t, []error{io.EOF, provider.ErrClosed}, []error{b.Cause(), a.Cause()})
		want := &provider.OpError{Op: "send", Status: verbs.WRFlushErr, Err: io.EOF}
		assert.ElementsMatch(t, []error{nil, nil, want}, sends())
		assert.Equal(t, want, b.Send(ctx, nil))
	})
}

func TestEveryCallGivesTheFirstFault(t *testing.T) {
	onWires(t, pair.Config{}, func(t *testing.T, c pair.Config) {
		ctx := pair.Context(t)
		a, b := callers(t, c, provider.ConnAttr{Blocking: provider.BlockingAttr{Receives: 1}})
		waiting := inBackground(1, func() error { return second(a.Recv(ctx, nil)) })
		err := a.Write(ctx, []byte("x"), a.there.Add(len(b.end.Buf)))
		assert.Equal(t, verbs.RemAccessErr, opError(t, err).Status)
		assert.ErrorContains(t, err, fmt.Sprintf("rkey %#x", a.there.RKey))
		refused := second(b.Recv(ctx, nil))
		require.NoError(t, b.Close())
		<-a.Done()
		for _, err := range []error{waiting()[0], refused, a.Send(ctx, nil), second(a.Recv(ctx, nil))} {
			assert.Equal(t, verbs.WRFlushErr, opError(t, err).Status)
			assert.ErrorIs(t, err, verbs.RemAccessErr)
			assert.NotErrorIs(t, err, io.EOF)
		}
	})
}

// idlePeer connects, and then does nothing. It listens unless it is given an address.
var idlePeer = testenv.NewRole("idle peer", func(args []string) error {
	ctx, pd := context.Background(), must(must(provider.Open()).AllocPD())
	if len(args) > 0 {
		must(pd.Dial(ctx, args[0], provider.ConnAttr{}))
	} else {
		l := must(pd.Listen(ctx, "127.0.0.1:0"))
		fmt.Printf("at %v.\n", l.Addr())
		must(l.Accept(ctx, provider.ConnAttr{}))
	}
	fmt.Println("connected")
	time.Sleep(time.Hour)
	return nil
})

func TestAKilledPeerIsNoEOF(t *testing.T) {
	for _, c := range []struct {
		name                 string
		roce, dials, sending bool
	}{
		{name: "idle listener"}, {name: "idle dialler", dials: true}, {name: "listener", sending: true}, {name: "dialler", dials: true, sending: true},
		{name: "on RoCE, where only a request can tell", roce: true, sending: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			ctx, h, config := pair.Context(t), testenv.Loopback(t), pair.Config{Ports: testenv.Ports(t)}
			env := []string{"TCPVERBS_PORTS=" + config.Ports.String()}
			if c.roce {
				config, env = roceConfig(t, impatient), []string{"TCPVERBS_WIRE=roce", "TCPVERBS_PORTS=", "TCPVERBS_LOCAL="}
			}
			pd := pair.Open(t, config).PD
			var peer *testenv.Process
			var conn *provider.Conn
			if c.dials {
				l := must(pd.Listen(ctx, "127.0.0.1:0"))
				peer = h.Start(h.Role(env, idlePeer, l.Addr().String()))
				conn = must(l.Accept(ctx, narrow))
			} else {
				peer = h.Start(h.Role(env, idlePeer))
				testenv.Eventually(t, "its address", func() bool { return listensAt.MatchString(peer.Output()) })
				conn = must(pd.Dial(ctx, listensAt.FindStringSubmatch(peer.Output())[1], narrow))
			}
			peer.WaitOutput("connected")
			waits := []func() []error{inBackground(2, func() error { return second(conn.Recv(ctx, nil)) })}
			if c.sending {
				waits = append(waits, inBackground(6, func() error { return conn.Send(ctx, nil) }))
				awaitQueued(t, conn.QP, 4)
			}
			peer.Kill()
			for _, wait := range waits {
				for _, err := range wait() {
					assert.ErrorIs(t, err, provider.ErrPeerLost)
					assert.NotErrorIs(t, err, io.EOF)
					assert.Equal(t, c.roce, errors.Is(err, syscall.ETIMEDOUT), err)
				}
			}
			if !c.roce {
				<-conn.Done()
				assert.ErrorIs(t, conn.Cause(), provider.ErrPeerLost)
			}
		})
	}
}

var listensAt = regexp.MustCompile(`at (\S+)\.\n`)

func TestAHandConnectedPeerIsLost(t *testing.T) {
	for _, silent := range []bool{false, true} {
		a := pair.Open(t, impatient)
		b, qp := pair.Open(t, a.Config), must(a.PD.CreateQP(provider.QPInitAttr{}))
		require.NoError(t, qp.Connect(b.QP.Endpoint())) // which never reaches RTR
		if !silent {
			require.NoError(t, b.QP.Close())
		}
		err := must(provider.NewBlocking(qp, provider.BlockingAttr{})).Send(pair.Context(t), nil)
		assert.ErrorIs(t, err, provider.ErrPeerLost)
		assert.Equal(t, verbs.RetryExcErr, opError(t, err).Status)
		assert.True(t, !silent || errors.Is(err, syscall.ETIMEDOUT), err)
	}
}

func jsonRecords(t *testing.T, log *testenv.Buffer) (all []map[string]any) {
	for line := range bytes.Lines([]byte(log.String())) {
		var record map[string]any
		require.NoError(t, json.Unmarshal(line, &record))
		delete(record, "time")
		all = append(all, record)
	}
	return all
}

func TestWithLogger(t *testing.T) {
	var out testenv.Buffer
	var level slog.LevelVar
	level.Set(slog.LevelError)
	logger := slog.New(slog.NewJSONHandler(&out, &slog.HandlerOptions{Level: &level}))
	a := pair.Open(t, pair.Config{Options: []provider.Option{provider.WithLogger(logger), provider.WithLog("error")}})
	b := pair.Open(t, pair.Config{Ports: a.Config.Ports, Options: []provider.Option{provider.WithLogger(logger), provider.WithLogger(nil)}})
	pair.Connect(a, b)
	wr := a.Request(verbs.OpRead, b, 8)
	wr.RKey++
	a.Post(wr)
	a.Sent(verbs.RemAccessErr)
	assert.Equal(t, []map[string]any{{
		"level": "ERROR", "msg": fmt.Sprintf("RC QP %#x to 127.0.0.1 QP %#x: %v", a.QP.Num(), b.QP.Num(), a.QP.Err()),
		"device": "tcpverbs0", "qpn": float64(a.QP.Num()), "peer": "127.0.0.1", "peer_qpn": float64(b.QP.Num()),
		"err": a.QP.Err().Error(), "status": "REM_ACCESS_ERR",
	}}, jsonRecords(t, &out))

	level.Set(slog.LevelInfo)
	require.NoError(t, a.Device.Close())
	records := jsonRecords(t, &out)
	assert.Equal(t, "INFO", records[len(records)-1]["level"])
	assert.Contains(t, records[len(records)-1]["msg"], "summary:")
}
