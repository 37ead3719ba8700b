// Steps counts the user instructions that a verbs program spends on each message, by
// single-stepping its main thread. It needs no performance counters, and knows nothing of the
// library but libibverbs' ABI.
//
//	steps [-profile] -peer PID COMMAND...
//
// COMMAND and the process PID are the ends of a long ping-pong, in a network namespace that is
// otherwise quiet. Once it is under way, their other threads are stopped where they sleep and their
// main threads are stepped in turn. That is thousands of times slower than running, so they share a
// clock that advances with their instructions. A message lasts from a poll of COMMAND's that returns
// a receive to the next such poll, and its count includes the program's own loop and the vDSO.
// Neither end polls before the other has had its turn, so no poll is empty for want of an answer.
package main
