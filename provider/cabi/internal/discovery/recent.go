package discovery

import (
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

// recent is the last call of Publish that succeeded.
var recent atomic.Pointer[publication]

type publication struct {
	devices []*host.Host
	root    string
	at      time.Time
}

// Unchanged returns what Publish did a moment ago, if a path is of a GID that is still empty. UCX goes
// through each card's 255 many times as it starts, and reading the machine for each would take it a minute.
func Unchanged(asked string) (root string, ok bool) {
	const moment = 50 * time.Millisecond
	last := recent.Load()
	index, err := strconv.ParseUint(path.Base(asked), 10, 8)
	if last == nil || err != nil || time.Since(last.at) > moment {
		return "", false
	}
	return last.root, slices.ContainsFunc(last.devices, func(h *host.Host) bool {
		return strings.Contains(asked, "/"+h.Name+"/ports/1/gid") && !h.GID(int(index)).Addr.IsValid()
	})
}
