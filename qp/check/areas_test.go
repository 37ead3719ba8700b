package check

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestAreasFindWhatOverlaps(t *testing.T) {
	extents := rapid.Custom(func(t *rapid.T) extent {
		scale := rapid.SampledFrom([]int{0, 6, 12, 26}).Draw(t, "scale")
		start := rapid.Uint64Range(0, 70).Draw(t, "start") << scale
		return extent{rapid.Uint64Range(0, 1).Draw(t, "space"), start, start + rapid.Uint64Range(1, 64).Draw(t, "length")<<scale}
	})
	rapid.Check(t, func(t *rapid.T) {
		var x areas
		var uses []*use
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				e := extents.Draw(t, "extent")
				if len(uses) > 0 && rapid.Bool().Draw(t, "again") {
					e = uses[0].area.extent
				}
				uses = append(uses, &use{role: rapid.SampledFrom([]role{source, target, result}).Draw(t, "role")})
				x.add(uses[len(uses)-1], e)
			},
			"remove": func(t *rapid.T) {
				if len(uses) > 0 {
					i := rapid.IntRange(0, len(uses)-1).Draw(t, "which")
					x.remove(uses[i])
					uses = slices.Delete(uses, i, i+1)
				}
			},
			"": func(t *rapid.T) {
				e := extents.Draw(t, "query")
				var found []*use
				for _, a := range x.overlapping(e) {
					found = append(found, a.all()...)
				}
				want := slices.DeleteFunc(slices.Clone(uses), func(u *use) bool { return !u.area.overlaps(e) })
				require.Len(t, found, len(want))
				for _, u := range want {
					require.True(t, slices.Contains(found, u))
				}
			},
		})
	})
}

func TestScatteredPiecesMakeTheBodyAndTearNoWord(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		q := New(Config{Seed: rapid.Uint64().Draw(t, "seed")}).NewQP(QPConfig{})
		body := Piece{rapid.Uint32Range(0, 99).Draw(t, "offset"), rapid.Uint32Range(0, 300).Draw(t, "length")}
		addr := rapid.Uint64Range(0, 15).Draw(t, "addr")
		pieces := q.Scatter(body, addr)
		require.Equal(t, pieces, q.Scatter(body, addr), "the seed fixes them")
		slices.SortFunc(pieces, func(a, b Piece) int { return int(a.Offset) - int(b.Offset) })
		at := body.Offset
		for i, p := range pieces {
			require.Equal(t, at, p.Offset)
			require.True(t, i == 0 || (addr+uint64(at-body.Offset))%wordSize == 0)
			at += p.Length
		}
		require.Equal(t, body.Offset+body.Length, at)
	})
}

func TestWaitsForPollsTakeAQuarterOfTheTime(t *testing.T) {
	var a allowance
	var now, lost time.Duration
	for ; now < 10*time.Second; now += 10 * time.Microsecond {
		wait := a.patience(now)
		require.LessOrEqual(t, wait, 20*time.Millisecond)
		a.spend(now, now+wait)
		a.spend(now, now+wait) // another QP's
		now, lost = now+wait, lost+wait
	}
	assert.InDelta(t, 0.25, float64(lost)/float64(now), 0.01)
}
