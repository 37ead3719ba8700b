// Package interop holds the tests that run unmodified verbs programs, and peers on
// plain sockets, against tcpverbs. Its hosts are network namespaces.
package interop
