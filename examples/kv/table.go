package main

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
)

// The table is an array of slots, probed in turn from a key's hash. A slot is a
// checksum of the rest, the two lengths, the key and the value. A remote read
// takes no lock, so it is the checksum that shows a slot caught in mid-change.
const (
	slots, slotSize = 1 << 14, 128
	slotHeader      = 6
)

var (
	errTooLong  = errors.New("the key and value do not fit a slot, or the key is empty")
	errFull     = errors.New("the table is full")
	errNotFound = errors.New("no such key")
)

func pack(key, value string) ([]byte, error) {
	if key == "" || slotHeader+len(key)+len(value) > slotSize {
		return nil, errTooLong
	}
	slot := make([]byte, slotSize)
	slot[4], slot[5] = byte(len(key)), byte(len(value))
	copy(slot[slotHeader:], key+value)
	binary.BigEndian.PutUint32(slot, crc32.ChecksumIEEE(slot[4:]))
	return slot, nil
}

// unpack reports whether a slot is whole. An empty one has the key "".
func unpack(slot []byte) (key, value string, whole bool) {
	if string(slot) == string(make([]byte, slotSize)) {
		return "", "", true
	}
	middle := slotHeader + int(slot[4])
	end := middle + int(slot[5])
	if end > slotSize || binary.BigEndian.Uint32(slot) != crc32.ChecksumIEEE(slot[4:]) {
		return "", "", false
	}
	return string(slot[slotHeader:middle]), string(slot[middle:end]), true
}

// find returns the offset of the slot that has key, or with errNotFound of the one
// that would. The server fetches from its memory, and a client by a read.
func find(key string, fetch func(offset int) ([]byte, error)) (offset int, value string, err error) {
	home := int(crc32.ChecksumIEEE([]byte(key)) % slots)
	for probe := 0; probe < slots; {
		offset = (home + probe) % slots * slotSize
		slot, err := fetch(offset)
		if err != nil {
			return 0, "", err
		}
		switch found, value, whole := unpack(slot); {
		case !whole: // fetch it again
		case found == "":
			return offset, "", errNotFound
		case found == key:
			return offset, value, nil
		default:
			probe++
		}
	}
	return 0, "", errFull
}
