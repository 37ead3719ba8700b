package qp

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tcpverbs/tcpverbs/qp/mem"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// However the stream is cut, no word is left half written, and the end waits for the rest.
func TestSinkStoresWholeWords(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		memory, domain := make([]byte, 256), new(mem.Table).NewDomain(nil)
		start, total := rapid.IntRange(0, 15).Draw(t, "start"), rapid.IntRange(1, 200).Draw(t, "total")
		span := mem.RangeOf(memory[start:][:total])
		span.IOVA = rapid.Uint64Range(0, 9).Draw(t, "iova")
		region, err := domain.Register(span, verbs.AccessLocalWrite)
		require.NoError(t, err)
		s := Sink{steps: steps{q: new(QP)}}
		require.True(t, s.begin(&mem.User{Domain: domain}, []verbs.SGE{{Addr: span.IOVA, Length: uint32(total), LKey: region.Key()}}, uint32(total), verbs.AccessLocalWrite))
		for done := 0; done < total; {
			size := rapid.IntRange(1, min(total-done, 50)).Draw(t, "piece")
			require.True(t, s.Put(bytes.Repeat([]byte{1}, size)))
			done += size
			stored := bytes.Count(memory, []byte{1})
			require.Equal(t, bytes.Repeat([]byte{1}, stored), memory[start:][:stored])
			if done == total {
				require.Equal(t, total, stored)
			} else if stored > 0 {
				require.Zero(t, (mem.RangeOf(memory).Addr+uintptr(start+stored))%wordSize)
				require.LessOrEqual(t, stored, min(done, total-wordSize))
			}
		}
	})
}
