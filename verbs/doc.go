// Package verbs holds the plain values of the RDMA verbs interface: work
// requests, completions, attributes and their enumerations. Package provider
// has the objects that act on them.
//
// Every enumeration has the numbers of its namesake in <infiniband/verbs.h>.
// Structs may gain fields, so write their literals with field names.
package verbs

import "strconv"

// name returns names[v], or kind(v) for a value that has no name.
func name[T ~uint8](names map[T]string, kind string, v T) string {
	if s, ok := names[v]; ok {
		return s
	}
	return kind + "(" + strconv.Itoa(int(v)) + ")"
}
