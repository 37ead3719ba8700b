package shmbind

// copyLines copies whole, aligned cache lines. A string move takes each line without first fetching it from the
// reader's cache, and the runtime makes none on AMD. That is 1.5 times as fast on Zen 5, or 3 times between two dies.
//
//go:noescape
func copyLines(to, from []byte)

// streamLines is copyLines that writes to memory, past the caches.
//
//go:noescape
func streamLines(to, from []byte)
