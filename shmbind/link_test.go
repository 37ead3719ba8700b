package shmbind

import (
	"bytes"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func connect(t require.TestingT) (a, b *Link) {
	var desk Desk
	defer desk.Close()
	offer, err := desk.Offer()
	require.NoError(t, err)
	b, err = Claim(&offer.Ticket, testenv.Patience)
	require.NoError(t, err)
	a, err = offer.Take()
	require.NoError(t, err)
	return a, b
}

func connected(t *testing.T) (a, b *Link) {
	a, b = connect(t)
	t.Cleanup(a.Abort)
	t.Cleanup(b.Abort)
	return a, b
}

func noise(n int, seed byte) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(p)
	return p
}

func readable(l *Link) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(l.FD()), Events: unix.POLLIN}}, 0)
	return n > 0
}

// drain reads until there is nothing.
func drain(l *Link) (all []byte) {
	for p := make([]byte, 100_000); ; {
		n, _ := l.Receive(p)
		if n == 0 {
			return all
		}
		all = append(all, p[:n]...)
	}
}

// The stream arrives whole however it is cut or trimmed, and a sleeper with work is always woken.
func TestStream(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := connect(t)
		defer a.Abort()
		defer b.Abort()
		size := rapid.OneOf(rapid.IntRange(1, 100), rapid.IntRange(1, 3*align), rapid.IntRange(1, 3*maxRecord), rapid.IntRange(ringSize/4, ringSize+1))
		var want, got []byte
		var unsent cursor
		rest := func() [][]byte { return append([][]byte{unsent.front()}, unsent.parts[1:]...) }
		send := func() {
			n, errno := a.Gather(rest())
			require.Contains(t, []unix.Errno{0, unix.EAGAIN}, errno)
			unsent.skip(n)
		}
		for step := range rapid.IntRange(1, 60).Draw(t, "steps") {
			readerSleeps, writerSleeps := !b.Listen(true, false), !unsent.done() && !a.Listen(false, true)
			switch action := rapid.IntRange(0, 9).Draw(t, "action"); {
			case action < 4 && unsent.done():
				for i, n := range rapid.SliceOfN(size, 1, 4).Draw(t, "parts") {
					unsent.parts = append(unsent.parts, noise(cacheLine+n, byte(4*step+i))[rapid.IntRange(0, cacheLine).Draw(t, "into a line"):][:n])
				}
				if want = append(want, slices.Concat(unsent.parts...)...); len(unsent.parts) > 1 {
					send()
				} else {
					n, _ := a.Send(unsent.front())
					unsent.skip(n)
				}
			case action < 4:
				send()
				writerSleeps = false
			case action == 5:
				a.Trim()
			default:
				into := [][]byte{make([]byte, size.Draw(t, "first")), make([]byte, size.Draw(t, "second"))}
				n, _ := b.Receive(into[0])
				got = append(got, into[0][:n]...)
				n, _ = b.Scatter(into)
				got = append(got, slices.Concat(into...)[:n]...)
			}
			require.False(t, readerSleeps && b.Pending() && !readable(b), "the reader sleeps on")
			require.False(t, writerSleeps && a.Room() && !readable(a) && !b.Pending(), "the writer sleeps on")
			a.Answer()
			b.Answer()
		}
		for got = append(got, drain(b)...); !unsent.done(); got = append(got, drain(b)...) {
			send()
		}
		require.True(t, bytes.Equal(want, got))
	})
}

func TestFaultsLoseNothing(t *testing.T) {
	a, b := connected(t)
	gone, err := unix.Mmap(-1, 0, maxRecord, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { _ = unix.Munmap(gone) }()
	_, errno := a.Gather([][]byte{gone})
	assert.Equal(t, unix.EFAULT, errno)
	_, _ = a.Send([]byte("kept"))
	_, errno = b.Scatter([][]byte{gone})
	assert.Equal(t, unix.EFAULT, errno)
	assert.Equal(t, "kept", string(drain(b)))
}

// What an earlier lap has left in the ring is never taken for a header.
func TestShortRecordsOverSeveralLaps(t *testing.T) {
	a, b := connected(t)
	random, source, got := rand.New(rand.NewPCG(1, 2)), bytes.Repeat([]byte{0xff}, 3*align), make([]byte, 4*align)
	for a.tail < 4*ringSize {
		want := 1 + random.IntN([]int{align, len(source)}[random.IntN(2)])
		for sent := 0; sent < want; {
			n, _ := a.Send(source[sent:want])
			sent += n
		}
		n, _ := b.Receive(got)
		require.Equal(t, []any{want, false}, []any{n, b.Pending()})
	}
}

func TestCloseDeliversAllAndThenEnds(t *testing.T) {
	a, b := connect(t)
	defer b.Abort()
	want := noise(5*ringSize, 1)
	delivered := a.Close(want, testenv.Patience)
	var got []byte
	testenv.Eventually(t, "the end", func() bool {
		b.Answer()
		got = append(got, drain(b)...)
		return b.ended
	})
	<-delivered
	n, errno := b.Receive(make([]byte, 1))
	assert.Equal(t, []any{0, unix.Errno(0), true}, []any{n, errno, bytes.Equal(want, got)})
}

func TestOnlyTheTicketFetchesTheMemory(t *testing.T) {
	var desk Desk
	defer desk.Close()
	for name, spoil := range map[string]func(*Offer){
		"claim": func(o *Offer) { o.Ticket.Claim[0]++ }, "name": func(o *Offer) { o.Ticket.Name[0]++ },
		"withdrawn": func(o *Offer) { _, _ = o.Take() },
	} {
		offer, err := desk.Offer()
		require.NoError(t, err)
		shown := *offer
		spoil(&shown)
		_, err = Claim(&shown.Ticket, testenv.Patience)
		assert.ErrorIs(t, err, ErrNotGiven, name)
		l, _ := offer.Take()
		assert.Nil(t, l, name)
	}
	offer, err := desk.Offer()
	require.NoError(t, err)
	ticket := offer.Ticket
	ticket.Proof[0]++
	_, err = Claim(&ticket, testenv.Patience)
	assert.ErrorIs(t, err, ErrNotGiven)
	l, _ := offer.Take()
	l.Abort()
}

func TestMemoryThatCouldShrinkIsRefused(t *testing.T) {
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	defer os.NewFile(uintptr(fd), "").Close()
	require.NoError(t, unix.Ftruncate(fd, memorySize))
	_, err = mapMemory(fd)
	assert.ErrorContains(t, err, "sealed")
}

// FuzzScribble has the other end write anywhere in the memory, between our calls. Each must return, within its buffers.
func FuzzScribble(f *testing.F) {
	for seed := range byte(30) {
		f.Add(noise(400, seed))
	}
	source, target := noise(ringSize, 0), make([]byte, ringSize)
	f.Fuzz(func(t *testing.T, script []byte) {
		a, b := connected(t)
		for step := range slices.Chunk(script[:len(script)/4*4], 4) {
			size := 1 + int(step[1])<<(step[2]%9)
			var n int
			switch step[0] % 8 {
			case 0: // where it does most harm
				at := []uint64{0, 128, 256, 384, controlSize + b.head%ringSize, controlSize + a.tail%ringSize}[step[1]%6]
				a.memory[at+uint64(step[2]%64)] = step[3]
			case 1:
				a.memory[controlSize+b.head%ringSize+uint64(step[2]%8)] = step[3] >> (step[1] % 8)
			case 2:
				n, _ = a.Send(source[:size])
			case 3:
				n, _ = a.Gather([][]byte{source[:size], source[:ringSize/4]})
				size += ringSize / 4
			case 4:
				n, _ = b.Receive(target[:size])
			case 5:
				n, _ = b.Scatter([][]byte{target[:size]})
			case 6:
				b.Pending()
			case 7:
				a.Trim()
				a.Listen(true, true)
			}
			require.LessOrEqual(t, n, size)
		}
	})
}
