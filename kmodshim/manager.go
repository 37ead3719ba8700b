package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/host"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/stream"
)

// NewManager returns a connection manager for one device or more, and chooses what carries its messages.
func NewManager(devices []*host.Host) *cm.Manager {
	shared := cm.NewShared(devices)
	return cm.New(shared, stream.New(shared), QPs{})
}
