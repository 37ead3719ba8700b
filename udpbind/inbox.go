package udpbind

import (
	"math/bits"
	"sync"

	"github.com/tcpverbs/tcpverbs/ibpacket"
	"github.com/tcpverbs/tcpverbs/internal/fifo"
)

// inbox is a queue of records. An empty one holds no buffer, and a burst leaves no garbage.
type inbox struct {
	chunks fifo.Queue[*chunk]
	bytes  int
}

// A chunk is whole records, in a buffer whose size is a power of two.
type chunk struct {
	records []byte
	taken   int
}

const leastChunk = 256

var spareChunks [17]sync.Pool // by the logarithm of their size

func newChunk(size int) *chunk {
	class := bits.Len(uint(size - 1))
	if c, ok := spareChunks[class].Get().(*chunk); ok {
		return c
	}
	return &chunk{records: make([]byte, 0, 1<<class)}
}

func (b *inbox) put(head *ibpacket.Head, segment int, packets []byte) {
	size := ibpacket.HeadSize + len(packets)
	var last *chunk
	if b.chunks.Len() > 0 {
		last = *b.chunks.At(b.chunks.Tail() - 1)
	}
	if last == nil || cap(last.records)-len(last.records) < size {
		last = newChunk(max(leastChunk, size, min(b.bytes, ibpacket.MaxRecord)))
		*b.chunks.Push() = last
	}
	start := len(last.records)
	last.records, b.bytes = append(head.Append(last.records, segment), packets...), b.bytes+size
	ibpacket.Record(last.records[start:]).SetLength()
}

// take moves the records that fit to p.
func (b *inbox) take(p []byte) (n int) {
	for b.chunks.Len() > 0 {
		c := *b.chunks.Front()
		record := ibpacket.First(c.records[c.taken:])
		if len(record) > len(p)-n {
			break
		}
		n, c.taken = n+copy(p[n:], record), c.taken+len(record)
		if c.taken == len(c.records) {
			*b.chunks.Pop(), c.records, c.taken = nil, c.records[:0], 0
			spareChunks[bits.Len(uint(cap(c.records)-1))].Put(c)
		}
	}
	b.bytes -= n
	return n
}
