package pair

import "github.com/tcpverbs/tcpverbs/provider"

// OnRoCE puts a Config on that wire, and takes back the settings that are TCP's.
func OnRoCE(c Config) Config {
	c.Options = append([]provider.Option{provider.WithWire("roce"), provider.WithLocal(""), provider.WithPorts(24000, 26047)}, c.Options...)
	return c
}
