// Package version says which build of tcpverbs this is.
package version

import (
	"runtime/debug"
	"strings"
)

// Release is the version of this source. The Makefile reads it from here.
const Release = "0.1.0"

// Module is the path of the Go module.
const Module = "github.com/tcpverbs/tcpverbs"

// String returns the release, followed by the commit and the Go version where
// the build recorded them: "0.1.0 (3f2a9c1d7e55, go1.26.0)".
func String() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return Release
	}
	var details []string
	for _, s := range info.Settings {
		if s.Key == "vcs.revision" && info.Main.Path == Module {
			details = append(details, s.Value[:min(12, len(s.Value))])
		}
	}
	return Release + " (" + strings.Join(append(details, info.GoVersion), ", ") + ")"
}
