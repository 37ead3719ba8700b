package testenv

import (
	"fmt"
	"os"
	"strings"
)

const roleFlag = "-testenv.role="

var roles = map[string]func(args []string) error{}

// Role is a function of the test binary that can run as a process of its own, on any Host.
type Role struct{ name string }

// NewRole registers main. Call it from a package-level variable's initialiser. The process exits
// with 0 if main returns nil; otherwise it prints the error and exits with 1.
func NewRole(name string, main func(args []string) error) Role {
	if roles[name] != nil {
		panic("testenv: two roles are named " + name)
	}
	roles[name] = main
	return Role{name}
}

// Args returns the command line that runs the role.
func (r Role) Args(args ...string) []string {
	return append([]string{self(), roleFlag + r.name}, args...)
}

// runRole does not return if this process was started as a role.
func runRole() {
	if len(os.Args) < 2 {
		return
	}
	name, ok := strings.CutPrefix(os.Args[1], roleFlag)
	if !ok {
		return
	}
	if err := roles[name](os.Args[2:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
	os.Exit(0)
}
