package mem

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/verbs"
)

// aside is far from where the kernel puts other mappings, so that none falls into a hole.
const aside, asidePages = 1 << 37, 12

const readWrite, fixed = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_FIXED

func init() { Watch(new(Summary)) }

func pageAt(i int) uintptr { return aside + uintptr(i)*pageSize }

func direct(number uintptr, a [5]uintptr) int64 {
	result, _, errno := unix.Syscall6(number, a[0], a[1], a[2], a[3], a[4], 0)
	if errno != 0 {
		return -int64(errno)
	}
	return int64(result)
}

func newCall(number uintptr, args [5]uintptr, await func() (int64, bool)) *Call {
	return &Call{Number: number, Args: args, Serial: watched.summary.Serial.Load(), Await: await, Quiesce: func(*Range) {}}
}

// registerAside registers new pages, each of which starts with its number, counted from 1.
func registerAside(t require.TestingT) (*User, *Region) {
	size := asidePages * pageSize
	require.EqualValues(t, aside, direct(unix.SYS_MMAP, [5]uintptr{aside, size, readWrite, fixed}))
	for i := range asidePages {
		Place(pageAt(i)).Store([]byte{byte(i + 1)})
	}
	user := &User{Domain: new(Table).NewDomain(nil)}
	region, err := user.Domain.Register(Range{Addr: aside, Length: uint64(size), IOVA: aside}, verbs.AccessLocalWrite)
	require.NoError(t, err)
	return user, region
}

// The kernel is the model: whether a call succeeds or fails, the region keeps just the pages that still have their numbers.
func TestRegionKeepsWhatCallsLeave(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		_, region := registerAside(t)
		defer region.Close()
		for range rapid.IntRange(1, 6).Draw(t, "calls") {
			first := rapid.IntRange(0, asidePages-1).Draw(t, "first")
			at := pageAt(first) + rapid.SampledFrom([]uintptr{0, 0, 0, 0, 1}).Draw(t, "askew")
			size := uintptr(rapid.IntRange(1, asidePages-first).Draw(t, "pages"))*pageSize - rapid.SampledFrom([]uintptr{0, 100}).Draw(t, "short")
			newSize, to := uintptr(rapid.IntRange(0, 3).Draw(t, "new pages"))*pageSize, pageAt(rapid.IntRange(0, asidePages).Draw(t, "to"))
			c := rapid.SampledFrom([][6]uintptr{
				{unix.SYS_MUNMAP, at, size},
				{unix.SYS_MUNMAP, at, 1 << 62},
				{unix.SYS_MMAP, at, size, readWrite, fixed},
				{unix.SYS_MMAP, at, size, readWrite, fixed &^ unix.MAP_ANON, 1 << 30},
				{unix.SYS_MADVISE, at, size, unix.MADV_DONTNEED},
				{unix.SYS_MADVISE, at, size, unix.MADV_REMOVE},
				{unix.SYS_MREMAP, at, size, newSize},
				{unix.SYS_MREMAP, at, size, newSize, unix.MREMAP_MAYMOVE | unix.MREMAP_FIXED, to},
				{unix.SYS_MREMAP, at, size, size, unix.MREMAP_MAYMOVE | unix.MREMAP_FIXED, to},
				{unix.SYS_SHMDT, at},
			}).Draw(t, "call")
			direct(unix.SYS_MLOCK, [5]uintptr{to, rapid.SampledFrom([]uintptr{0, pageSize}).Draw(t, "locked")}) // madvise stops there

			var result int64
			call := newCall(c[0], [5]uintptr(c[1:]), func() (int64, bool) { return result, true })
			held := call.Begin()
			result = direct(call.Number, call.Args)
			if held {
				call.End()
			}
			for i := range asidePages {
				var number [1]byte
				there := move(pageAt(i), number[:], false) && number[0] == byte(i+1)
				require.Equal(t, there, region.grant.pages.fateOf(pageAt(i)) == kept, "page %d after %x gave %d", i, c, result)
				if !there {
					move(pageAt(i), []byte{0}, true) // or a page that was moved here could go home
				}
			}
		}
	})
}

func TestAccessAwaitsACall(t *testing.T) {
	for name, c := range map[string]struct {
		flags    uintptr
		returns  bool
		want     byte
		accepted bool
	}{
		"that succeeds":     {flags: fixed, returns: true, want: 0, accepted: true},
		"that fails":        {flags: fixed &^ unix.MAP_PRIVATE, returns: true, want: 0xEE, accepted: true},
		"that is very slow": {want: 1},
	} {
		t.Run(name, func(t *testing.T) {
			user, region := registerAside(t)
			defer region.Close()
			store := func(addr uintptr) bool {
				span, _ := user.Resolve(verbs.SGE{Addr: uint64(addr), Length: 1, LKey: region.Key()}, 0)
				return span.Store([]byte{0xEE})
			}
			waits, args := 0, [5]uintptr{aside, pageSize, readWrite, c.flags}
			call := newCall(unix.SYS_MMAP, args, func() (int64, bool) {
				waits++
				return direct(unix.SYS_MMAP, args), c.returns
			})
			require.True(t, call.Begin())
			assert.True(t, store(pageAt(1)))
			assert.Zero(t, waits, "the call cannot take that page")
			assert.Equal(t, c.accepted, store(aside))
			assert.Equal(t, 1, waits)
			got := make([]byte, 1)
			Place(aside).Load(got)
			assert.Equal(t, c.want, got[0])
			assert.Equal(t, c.want == 0xEE, region.grant.direct(), "only a failure leaves the fast path open")
		})
	}
}

func TestEmptyingSparesPartOfAHugePage(t *testing.T) {
	huge, all := 4*pageSize, extent{aside, pageAt(8)}
	r := &pages{extent: all, mappings: []mapping{{extent: all, pageSize: huge}}}
	r.lose(loss{extent{aside, pageAt(6)}, emptied})
	assert.Equal(t, []fate{dropped, kept}, []fate{r.fateOf(pageAt(3)), r.fateOf(pageAt(4))})
}
