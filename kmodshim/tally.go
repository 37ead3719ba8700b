package kmodshim

import (
	"sync"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/tally"
)

// This file tells "tcpverbs run --require", if the process is under it, what the devices carry.

// tallyEvery bounds the traffic that goes uncounted when a process is killed.
const tallyEvery = 100 * time.Millisecond

// noteUse says that a request has reached a peer or come from one.
var noteUse = sync.OnceFunc(func() {
	tally.MarkUsed()
	if tally.Wanting() {
		go func() {
			for tally.Wanting() {
				time.Sleep(tallyEvery)
				for _, d := range opened.list() {
					d.tallyTraffic()
				}
			}
		}()
	}
})

// noteLink is noteUse, unless a UD queue pair has connected to itself, as UCX does whether or not its program sends anything.
func (q *QP) noteLink(l *connection) {
	if r := l.route; r == nil || r.qpn != q.num || r.gid != q.dev.SourceGID(r.own) {
		noteUse()
	}
}

// tallyTraffic reports the bytes that the device has carried. The caller holds no lock.
func (d *Device) tallyTraffic() {
	if tally.Wanting() {
		t, _ := d.total(false)
		d.tallied.Report(t.SentBytes, t.ReceivedBytes)
	}
}
