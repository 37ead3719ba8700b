// Cabi is libtcpverbs-engine.so: the Go half of our libibverbs.so.1.
//
// The C half, in front/, is what programs link. It stays inert until a device
// is used, and then loads this one; abi.h lists the calls between them. Both
// only translate. What a verb does is decided in package provider.
//
// No call blocks here. A thread that waits does so in C, where signals and
// cancellation reach it.
package main

func main() {}
