// Steps counts the user instructions that a verbs program spends on each message, by
// single-stepping its main thread. It needs no performance counters, and knows nothing of the
// library but libibverbs' ABI.
//
//	steps [-profile] [-from CPU] COMMAND...
//
// COMMAND is one end of a long ping-pong, in a network namespace that is otherwise quiet. Once it is
// under way, its other threads are stopped where they sleep and its main thread is stepped. That is
// thousands of times slower than running, so the thread is given a clock that advances with its
// instructions. A message lasts from a poll that returns a receive to the next such poll, and its
// count includes the program's own loop and the vDSO. The peer runs at full speed and has
// answered by the time it is polled for; messages for which it was late are left out.
package main
