package kmodshim

import (
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/gsi"
	"github.com/tcpverbs/tcpverbs/kmodshim/cm/stream"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

// NewManager returns a connection manager for one device or more, and chooses what carries its messages.
func NewManager(devices []*host.Host) *cm.Manager {
	shared := cm.NewShared(devices)
	if devices[0].Settings.Wire == settings.WireRoCE {
		return cm.New(shared, gsi.New(shared), QPs{})
	}
	return cm.New(shared, stream.New(shared), QPs{})
}
