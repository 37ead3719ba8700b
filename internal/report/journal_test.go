package report

import (
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestJournalKeepsEveryWritersReports(t *testing.T) {
	j, _, err := NewJournal()
	require.NoError(t, err)
	const writers, each = 4, 500
	var all sync.WaitGroup
	for pid := range writers {
		all.Go(func() {
			for i := range each {
				j.Add(&Report{PID: pid, Message: strings.Repeat("x", i)})
			}
		})
	}
	var next [writers]int
	for at, seen := uint64(0), 0; seen < writers*each; {
		var reports []Report
		reports, at = j.Read(at, false)
		for _, r := range reports {
			require.Len(t, r.Message, next[r.PID])
			next[r.PID]++
			seen++
		}
	}
	all.Wait()
}

func TestJournalOutlivesAWriterAndCountsWhatItLoses(t *testing.T) {
	j, _, err := NewJournal()
	require.NoError(t, err)
	j.Add(&Report{Message: "its writer was killed"})
	j.words[1].Store(0)
	long := strings.Repeat("x", 1<<20)
	for _, warning := range []bool{true, false} {
		for range 12 {
			j.Add(&Report{Warning: warning, Message: long})
		}
	}
	early, _ := j.Read(0, false)
	assert.Empty(t, early)
	reports, _ := j.Read(0, true)
	errors := 0
	for _, r := range reports {
		if !r.Warning {
			errors++
		}
	}
	assert.GreaterOrEqual(t, errors, 7, "warnings leave room")
	assert.EqualValues(t, 12-errors, j.Lost())
}
