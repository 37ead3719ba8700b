package qp

// RepeatAck makes an RC queue pair acknowledge again what it has already. The peer
// ignores that, so it serves to test a connection.
func (q *QP) RepeatAck() { q.resp.ackWanted = true }
