package port_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/testenv"
	"github.com/tcpverbs/tcpverbs/udpbind/port"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// holder takes a seat, as the user that an argument names, and returns each packet to its sender with the seat's index in front.
var holder = testenv.NewRole("holder", func(args []string) error {
	for _, arg := range args {
		uid, _ := strconv.Atoi(arg)
		if err := syscall.Setuid(uid); err != nil {
			return err
		}
	}
	s, err := port.Take()
	if err != nil {
		return err
	}
	fmt.Printf("seat %d.\n", s.Index())
	for p := make([]byte, 512); ; {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.FD()), Events: unix.POLLIN}}, -1)
		if n, from, err := unix.Recvfrom(s.FD(), p[2:], 0); err == nil {
			binary.BigEndian.PutUint16(p, uint16(s.Index()))
			_ = unix.Sendto(s.FD(), p[:2+n], 0, from)
		}
	}
})

func start(t *testing.T, args ...string) *testenv.Process {
	testenv.NeedNamespaces(t)
	line := holder.Args(args...)
	return testenv.Start(t, exec.Command(line[0], line[1:]...))
}

func indexOf(t *testing.T, p *testenv.Process) (index int) {
	_, err := fmt.Sscanf(p.WaitOutput(".\n"), "seat %d.", &index)
	require.NoError(t, err)
	return index
}

func stop(t *testing.T, p *testenv.Process) {
	p.Signal(unix.SIGSTOP)
	require.NoError(t, unix.Waitid(unix.P_PID, p.Pid(), new(unix.Siginfo), unix.WSTOPPED, nil))
}

func take(t *testing.T) *port.Seat {
	testenv.NeedNamespaces(t)
	s, err := port.Take()
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}

func packet(qpn uint32) []byte {
	p := make([]byte, 280)
	binary.BigEndian.PutUint32(p[4:], 0xc0<<24|qpn)
	return p
}

func send(t *testing.T, to string, p []byte) net.Conn {
	conn, err := net.Dial("udp", net.JoinHostPort(to, "4791"))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	_, err = conn.Write(p)
	require.NoError(t, err)
	return conn
}

// requireSteered checks that the ends of a holder's range reach it, in both families.
func requireSteered(t *testing.T, index int) {
	t.Helper()
	for to, qpn := range map[string]int{"127.0.0.1": index * port.QPs, "::1": (index+1)*port.QPs - 1} {
		conn, answer := send(t, to, packet(uint32(qpn))), make([]byte, 2)
		require.NoError(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
		_, err := conn.Read(answer)
		require.NoError(t, err)
		require.Equal(t, index, int(binary.BigEndian.Uint16(answer)))
	}
}

func requireArrives(t *testing.T, fd int, p []byte) {
	t.Helper()
	send(t, "127.0.0.1", p)
	got := make([]byte, 512)
	testenv.Eventually(t, "the packet arrives", func() bool {
		n, _ := unix.Read(fd, got)
		return n == len(p)
	})
	require.Equal(t, p, got[:len(p)])
}

func TestCrowdSharesThePortAndOutlivesItsFounder(t *testing.T) {
	var crowd []*testenv.Process
	for range 64 {
		crowd = append(crowd, start(t))
	}
	byIndex := map[int]*testenv.Process{}
	for _, p := range crowd {
		byIndex[indexOf(t, p)] = p
	}
	require.Len(t, byIndex, len(crowd))
	for index, p := range byIndex {
		requireSteered(t, index)
		if index%4 != 0 {
			p.Kill()
			delete(byIndex, index)
		}
	}
	newcomer := start(t)
	byIndex[indexOf(t, newcomer)] = newcomer
	for index := range byIndex {
		requireSteered(t, index)
	}
}

func TestStoppedHoldersBlockNobody(t *testing.T) {
	first := start(t)
	a := indexOf(t, first)
	stop(t, first)
	second := start(t)
	b := indexOf(t, second)
	stop(t, second)
	third := start(t)
	c := indexOf(t, third)
	requireSteered(t, c)

	first.Signal(unix.SIGCONT)
	second.Signal(unix.SIGCONT)
	for _, index := range []int{a, b, c} {
		requireSteered(t, index)
	}
	first.Kill()
	requireSteered(t, b)
	requireSteered(t, c)
	third.Kill()
	requireSteered(t, b)
	requireSteered(t, indexOf(t, start(t)))
}

func TestFullPoolGetsAnother(t *testing.T) {
	for range 165 {
		s := take(t)
		requireArrives(t, s.FD(), packet(s.FirstQPN()))
	}
}

func TestMADsAreSteered(t *testing.T) {
	a, b := take(t), take(t)
	requests, err := a.Requests()
	require.NoError(t, err)
	defer fds.Close(requests)
	require.NoError(t, a.Steer())
	mad := func(attribute uint16, local, remote uint32) []byte {
		p := packet(1)
		binary.BigEndian.PutUint16(p[36:], attribute)
		binary.BigEndian.PutUint32(p[44:], local)
		binary.BigEndian.PutUint32(p[48:], remote)
		return p
	}
	for attribute := uint16(0x11); attribute <= 0x16; attribute++ {
		requireArrives(t, a.FD(), mad(attribute, b.FirstID(), a.FirstID()))
		requireArrives(t, b.FD(), mad(attribute, a.FirstID(), b.FirstID()+port.IDs-1))
	}
	requireArrives(t, b.FD(), mad(0x18, b.FirstID(), a.FirstID()))
	requireArrives(t, requests, mad(0x10, b.FirstID(), b.FirstID()))
	requireArrives(t, requests, mad(0x17, b.FirstID(), b.FirstID()))
	requireArrives(t, requests, mad(0x12, b.FirstID(), 0))
}

func TestLastHolderFreesThePort(t *testing.T) {
	testenv.NeedNamespaces(t)
	require.NoError(t, port.Probe())
	other, err := net.ListenPacket("udp", ":4791")
	require.NoError(t, err)
	defer other.Close()
	err = port.Probe()
	assert.ErrorIs(t, err, unix.EADDRINUSE)
	assert.ErrorContains(t, err, "an address of its own")
}

func TestAnotherUserGetsNoSocket(t *testing.T) {
	if mapped, _ := os.ReadFile("/proc/self/uid_map"); !strings.Contains(string(mapped), "4294967295") {
		testenv.Skip(t, "only root can run a process as another user")
	}
	index := indexOf(t, start(t, "1000"))
	err := port.Probe()
	assert.ErrorIs(t, err, unix.EADDRINUSE)
	assert.ErrorContains(t, err, "another user (uid 1000")

	conn, err := net.Dial("unix", fmt.Sprintf("@tcpverbs/roce/seat/%d", index))
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.EOF)
}
