package kmodshim

import (
	"os"
	"sync"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// witness tells "tcpverbs run --require", if this process is under it, that a request has reached a peer or come from one.
var witness = sync.OnceFunc(func() {
	if path := os.Getenv(settings.WitnessVariable); path != "" {
		_ = os.Truncate(path, 1) // on another host there is no such file
	}
})
