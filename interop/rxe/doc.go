// Package rxe has only tests, of the wire roce against Linux's Soft-RoCE in a QEMU guest. "make test-roce" runs them.
package rxe
