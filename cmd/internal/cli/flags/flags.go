// Package flags gives a command a flag for each setting. It stands apart from
// package settings so that the engine does not link cobra.
package flags

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tcpverbs/tcpverbs/internal/secure"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

// Flags holds the settings flags of one command.
type Flags struct{ values []*value }

// Bind adds the flags to set, which is cmd.Flags() or cmd.PersistentFlags().
func Bind(cmd *cobra.Command, set *pflag.FlagSet) *Flags {
	f := &Flags{}
	initial := settings.Default()
	for _, d := range settings.Definitions() {
		v := &value{definition: d, text: initial.Get(d)}
		f.values = append(f.values, v)
		flag := set.VarPF(v, d.Name, "", d.Usage)
		if v.IsBoolFlag() {
			flag.NoOptDefVal = "true"
		}
		if d.Arg != "FILE" {
			// It fails only for a flag that is absent or was bound before.
			_ = cmd.RegisterFlagCompletionFunc(d.Name, cobra.FixedCompletions(d.Choices, cobra.ShellCompDirectiveNoFileComp))
		}
	}
	return f
}

// Apply copies the flags that were given into the process's environment, where
// provider.Open and child processes find them, and returns the settings that
// result. The error names any bad variable that no flag replaced.
func (f *Flags) Apply() (settings.Settings, error) {
	for _, v := range f.values {
		if !v.given {
			continue
		}
		if err := os.Setenv(v.definition.Variable(), v.text); err != nil {
			return settings.Default(), fmt.Errorf("--%s: %w", v.definition.Name, err)
		}
	}
	return settings.FromEnv(os.Environ())
}

// ApplyForChildren is Apply for a command that starts other processes. A key in
// a pipe would reach only the first of them, so it is moved to where all can read it.
func (f *Flags) ApplyForChildren() (settings.Settings, error) {
	s, err := f.Apply()
	if err != nil || s.KeyFile == "" {
		return s, err
	}
	if s.KeyFile, err = secure.Share(s.KeyFile); err != nil {
		return s, fmt.Errorf("%s: %w", settings.KeyVariable, err)
	}
	return s, os.Setenv(settings.KeyVariable, s.KeyFile)
}

// value is a pflag.Value that holds a setting in its plain form.
type value struct {
	definition settings.Definition
	text       string
	given      bool
}

func (v *value) String() string   { return v.text }
func (v *value) IsBoolFlag() bool { return v.definition.Arg == "" }

func (v *value) Type() string {
	if v.IsBoolFlag() {
		return "bool"
	}
	return v.definition.Arg
}

func (v *value) Set(text string) error {
	if v.given && v.definition.List {
		text = v.text + " " + text
	}
	s := settings.Default()
	if err := s.Set(v.definition.Name, text); err != nil {
		if bad, ok := errors.AsType[*settings.ValueError](err); ok {
			return bad.Reason // pflag names the flag and the value
		}
		return err
	}
	v.text, v.given = s.Get(v.definition), true
	return nil
}
