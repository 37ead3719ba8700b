//go:build !amd64

package shmbind

func copyLines(to, from []byte) { copy(to, from) }

func streamLines(to, from []byte) { copy(to, from) }
