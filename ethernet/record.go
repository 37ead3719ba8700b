package ethernet

import "encoding/binary"

// A QP and its packet socket exchange a stream of records, as other QPs and their links exchange
// one of frames. A record is RecordSize bytes and then an Ethernet frame. The first four are that frame's
// length. The last are its Offload on the way out, and its time of arrival on the way in.
const RecordSize = 16

// BeginRecord appends an empty record, to which the caller appends its frame.
func BeginRecord(b []byte) []byte { return append(b, make([]byte, RecordSize)...) }

// EndRecord ends the record at b[start:].
func EndRecord(b []byte, start int) []byte {
	binary.NativeEndian.PutUint32(b[start:], uint32(len(b)-start-RecordSize))
	return b
}

// RecordLength returns that of the record which starts p, as far as p shows it.
func RecordLength(p []byte) int {
	if len(p) < RecordSize {
		return RecordSize
	}
	return RecordSize + int(binary.NativeEndian.Uint32(p))
}

// ArrivalTime returns a record's, in nanoseconds since 1970.
func ArrivalTime(record []byte) int64 {
	return int64(binary.NativeEndian.Uint64(record[RecordSize-8:]))
}
