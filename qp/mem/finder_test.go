package mem

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/verbs"
)

func TestAFinderRemembersNoMoreThanIsStillTrue(t *testing.T) {
	var f Finder
	user, span := &User{Domain: new(Table).NewDomain(nil)}, RangeOf(make([]byte, 100))
	region, err := user.Domain.Register(span, verbs.AccessLocalWrite)
	require.NoError(t, err)
	find := func(offset int64, length uint32, want verbs.Access) Place {
		return f.Find(user, span.IOVA+uint64(offset), length, region.Key(), want)
	}
	require.EqualValues(t, span.Addr, find(0, 100, verbs.AccessLocalWrite))
	require.EqualValues(t, span.Addr+99, find(99, 1, verbs.AccessLocalWrite))
	require.Zero(t, find(99, 2, verbs.AccessLocalWrite))
	require.Zero(t, find(-1, 2, verbs.AccessLocalWrite))
	require.Zero(t, find(0, 1, verbs.AccessRemoteWrite))

	require.NoError(t, region.Change(user.Domain, span, 0))
	require.Zero(t, find(0, 1, verbs.AccessLocalWrite))
	require.NotZero(t, find(0, 1, 0))
	require.NoError(t, region.Close())
	require.Zero(t, find(0, 1, 0))
}
