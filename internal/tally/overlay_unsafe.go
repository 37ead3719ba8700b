package tally

import "unsafe"

const size = int(unsafe.Sizeof(Tally{}))

// overlay returns the tally in a segment of that size.
func overlay(segment []byte) *Tally { return (*Tally)(unsafe.Pointer(&segment[0])) }
