//go:build !arm64

package mem

import (
	"runtime"
	"sync/atomic"
)

var fence atomic.Uint32

// orderStores makes other cores see the stores before it ahead of those after it.
func orderStores() {
	if runtime.GOARCH != "amd64" { // which keeps stores in order by itself
		fence.Add(1)
	}
}
