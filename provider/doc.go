// Package provider is RDMA verbs over the kernel's TCP, for Go programs. It needs
// no cgo, RDMA card, kernel module or privilege, and talks to C programs that run
// under "tcpverbs run".
//
// [Open] gives a [Device]. A [PD] on it registers memory and creates queue pairs,
// and a [CQ] gives the completions of their work. Package verbs has the requests,
// completions and attributes.
//
// There are two ways to connect. [PD.Listen] and [PD.Dial] meet at a host and port,
// as rdma_cm does. Or exchange each [QP.Endpoint] by any means and call [QP.Connect].
//
// There are two ways to work. The calls of [Blocking], which every [Conn] has, send, receive, read and
// write plain slices, take a context, and return when they are done. Or post requests with [QP.PostSend]
// and [QP.PostRecv], and poll for their completions, which lets one goroutine keep many in flight.
//
// Every method is safe for concurrent use. Goroutines that use different CQs, and
// QPs that share none, take no common lock.
//
// Close the Device before the program exits. Until then an acknowledgement may be
// waiting for a message to ride on, and the peer's last request would fail without it.
package provider
