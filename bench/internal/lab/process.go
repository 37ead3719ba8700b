package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A Side is what a command line needs to know about one end of a measurement.
type Side struct {
	Host Host
	// Port is for the two ends to meet on, and has not been used before.
	Port string
	// Peer holds the server's address for the client, and is empty for the server.
	Peer []string
	// ServerPID is 0 for the server itself.
	ServerPID int
}

// A Meeting is a server that is listening, and the client that is yet to run.
type Meeting struct {
	// Tee, if set, is given the client's output as it comes.
	Tee io.Writer

	lab    *Lab
	server *process
	host   Host
	client []string
}

// Pair runs a server and then its client, each on its own core, and returns the client's output.
func (l *Lab) Pair(ctx context.Context, p Path, command func(Side) []string) (string, error) {
	m, err := l.Serve(ctx, p, command)
	if err != nil {
		return "", err
	}
	return m.Run(ctx)
}

// Serve is the first half of Pair. The server is killed when ctx ends.
func (l *Lab) Serve(ctx context.Context, p Path, command func(Side) []string) (*Meeting, error) {
	return l.ServeAt(ctx, p, func(port int) int { return port }, command)
}

// ServeAt is Serve for a server whose TCP port is a function of the port that it is given.
func (l *Lab) ServeAt(ctx context.Context, p Path, listener func(int) int, command func(Side) []string) (*Meeting, error) {
	if err := l.Prepare(ctx, p); err != nil {
		return nil, err
	}
	// Below both tcpverbs' own ports and the ephemeral ones.
	l.lastPort = (l.lastPort + 1) % 10000
	port := 10000 + l.lastPort
	server, err := l.start(ctx, p.Server, nil, Pin(l.ServerCPU, command(Side{Host: p.Server, Port: strconv.Itoa(port)})))
	if err != nil {
		return nil, err
	}
	if err := server.awaitListener(listener(port)); err != nil {
		return nil, err
	}
	client := command(Side{Host: p.Client, Port: strconv.Itoa(port), Peer: []string{p.Server.Addr}, ServerPID: server.pid})
	return &Meeting{lab: l, server: server, host: p.Client, client: Pin(l.ClientCPU, client)}, nil
}

// Run is the second half of Pair. If either end fails, the other is killed.
func (m *Meeting) Run(ctx context.Context) (string, error) {
	client, err := m.lab.start(ctx, m.host, m.Tee, m.client)
	if err != nil {
		m.server.kill()
		return "", err
	}
	first, second := client, m.server
	select {
	case <-client.done:
	case <-m.server.done:
		first, second = second, first
	}
	if first.err != nil {
		second.kill()
	}
	<-second.done
	return client.output.String(), errors.Join(first.err, second.err)
}

// Sample is Run for a client that leaves early: it then kills the server.
func (m *Meeting) Sample(ctx context.Context) (string, error) {
	defer m.server.stop()
	client, err := m.lab.start(ctx, m.host, m.Tee, m.client)
	if err != nil {
		return "", err
	}
	<-client.done
	return client.output.String(), client.err
}

// Alone runs one command, which places itself on cores, on the Loopback host.
func (l *Lab) Alone(ctx context.Context, args []string) (string, error) {
	if err := l.Prepare(ctx, Loopback); err != nil {
		return "", err
	}
	p, err := l.start(ctx, Loopback.Client, nil, args)
	if err != nil {
		return "", err
	}
	<-p.done
	return p.output.String(), p.err
}

// Crowd starts n busy processes on each side's core of the Loopback host, which must be prepared.
func (l *Lab) Crowd(ctx context.Context, n int) (disperse func(), err error) {
	var crowd []*process
	disperse = func() {
		for _, p := range crowd {
			p.stop()
		}
	}
	for _, cpu := range slices.Repeat([]int{l.ClientCPU, l.ServerCPU}, n) {
		p, err := l.start(ctx, Loopback.Client, nil, Pin(cpu, []string{"sh", "-c", "while :; do :; done"}))
		if err != nil {
			disperse()
			return nil, err
		}
		crowd = append(crowd, p)
	}
	return disperse, nil
}

// Pin confines a command to one core.
func Pin(cpu int, args []string) []string {
	return slices.Concat([]string{"taskset", "-c", strconv.Itoa(cpu)}, args)
}

// A process's output and err may be read once done is closed.
type process struct {
	pid    int
	kill   context.CancelFunc
	done   chan struct{}
	output bytes.Buffer
	err    error
}

func (l *Lab) start(ctx context.Context, h Host, tee io.Writer, args []string) (*process, error) {
	line := strings.Join(args, " ")
	if l.Trace != nil {
		fmt.Fprintf(l.Trace, "%s$ %s\n", h.Name, line)
	}
	ctx, kill := context.WithCancel(ctx)
	p := &process{kill: kill, done: make(chan struct{})}
	cmd := exec.CommandContext(ctx, "ip", slices.Concat([]string{"netns", "exec", h.Name}, args)...)
	cmd.Env = append(os.Environ(), "TCPVERBS_ADDR="+h.Addr)
	cmd.Stdout = &p.output
	if tee != nil {
		cmd.Stdout = io.MultiWriter(&p.output, tee)
	}
	cmd.Stderr = cmd.Stdout
	// SIGTERM first, since only mpirun itself can end its ranks.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 3 * time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if l.cgroup != nil {
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(l.cgroup.Fd())
	}
	if err := cmd.Start(); err != nil {
		kill()
		return nil, err
	}
	p.pid = cmd.Process.Pid
	go func() {
		defer close(p.done)
		defer kill()
		if err := cmd.Wait(); err != nil {
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				err = errors.New("hung, and was killed")
			}
			p.err = fmt.Errorf("%s: %w\n%s", line, err, lastLines(p.output.String(), 8))
		}
	}()
	return p, nil
}

func (p *process) stop() {
	p.kill()
	<-p.done
}

func (p *process) awaitListener(port int) error {
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	for {
		for _, table := range []string{"tcp", "tcp6"} {
			// A failed read means that the process has ended, which is seen below.
			sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", p.pid, table))
			if listening.Match(sockets) {
				return nil
			}
		}
		select {
		case <-p.done:
			return errors.Join(errors.New("the server ended before it listened"), p.err)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
