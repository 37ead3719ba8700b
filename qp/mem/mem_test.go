package mem

import (
	"bufio"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestKeysSurviveGrowthAndDoNotComeBack(t *testing.T) {
	user, span := User{Domain: new(Table).NewDomain(nil)}, RangeOf(make([]byte, 8))
	var regions []*Region
	for range 5000 {
		r, err := user.Domain.Register(span, 0)
		require.NoError(t, err)
		regions = append(regions, r)
		if len(regions)%2 == 0 {
			require.NoError(t, r.Close())
		}
	}
	var bits uint32
	for i, r := range regions {
		_, ok := user.Resolve(verbs.SGE{Addr: span.IOVA, Length: 8, LKey: r.Key()}, 0)
		require.Equal(t, i%2 == 0, ok)
		bits |= r.Key()
	}
	assert.Equal(t, ^uint32(0), bits)
}

// Older kernels lack PROCMAP_QUERY and MADV_POPULATE_WRITE.
func TestFallbacksAgreeAboutMappings(t *testing.T) {
	for _, prot := range []int{unix.PROT_NONE, unix.PROT_READ, unix.PROT_READ | unix.PROT_WRITE} {
		page, err := unix.Mmap(-1, 0, os.Getpagesize(), prot, unix.MAP_PRIVATE|unix.MAP_ANON)
		require.NoError(t, err)
		addr, want := RangeOf(page).Addr, []bool{prot&unix.PROT_READ != 0, prot&unix.PROT_WRITE != 0}
		maps, err := os.Open("/proc/self/maps")
		require.NoError(t, err)
		m := scanMapping(bufio.NewScanner(maps), addr)
		assert.True(t, m.has(addr) && !m.shared && !m.file())
		assert.Equal(t, want, []bool{m.readable, m.writable})
		assert.Equal(t, want, []bool{touch(addr, false), touch(addr, true)})
		assert.Equal(t, want, []bool{populate(addr, 1, false), populate(addr, 1, true)})
		require.NoError(t, maps.Close())
	}
}
