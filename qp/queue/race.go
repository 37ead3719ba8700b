//go:build race

package queue

// raceDetector says that the race detector is on. It sees order only in atomic operations.
const raceDetector = true
