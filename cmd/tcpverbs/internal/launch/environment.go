package launch

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/settings"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

// A Variable is an environment variable.
type Variable struct{ Name, Value string }

// Environment returns the variables that put a program on tcpverbs: the two of
// the dynamic loader, and each setting that getenv shows to be set. What
// getenv has in the loader's lists is kept, and nothing is added twice.
//
// Both lists are needed: the path alone loses to a program's RPATH, and
// preloading alone misses a dlopen of "libibverbs.so".
func Environment(libs Libraries, s settings.Settings, getenv func(string) string) ([]Variable, error) {
	for _, file := range []*string{&s.KeyFile, &s.Trace} {
		if *file != "" { // the program may change its directory
			path, err := filepath.Abs(*file)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", *file, err)
			}
			*file = path
		}
	}
	// The user's preloads stay in front: a sanitizer's runtime must be first.
	preload := strings.FieldsFunc(getenv("LD_PRELOAD"), func(r rune) bool { return r == ':' || r == ' ' })
	if !slices.Contains(preload, libs.preload()) {
		preload = append(preload, libs.preload())
	}
	path := []string{string(libs)}
	if old := getenv("LD_LIBRARY_PATH"); old != "" { // an empty entry would mean the working directory
		path = append(path, slices.DeleteFunc(strings.Split(old, ":"), func(dir string) bool { return dir == string(libs) })...)
	}
	vars := []Variable{{"LD_PRELOAD", strings.Join(preload, ":")}, {"LD_LIBRARY_PATH", strings.Join(path, ":")}}
	for _, d := range settings.Definitions() {
		if getenv(d.Variable()) != "" {
			vars = append(vars, Variable{d.Variable(), s.Get(d)})
		}
	}
	if s.Like != "" {
		vars = append(vars, Variable{host.ToldVariable, host.Told(s.Like)})
	}
	return vars, nil
}

// Cards says once, for all of a command's processes, what of TCPVERBS_LIKE cannot be matched.
// It returns a value of that which they can all read, from any folder.
func Cards(s settings.Settings) (string, error) {
	lines, err := host.Unmatched(s)
	if err != nil {
		return "", err
	}
	for _, line := range lines {
		diag.New(s.Log).Noticef("%s", line)
	}
	if like.IsText(s.Like) || like.IsFleeting(s.Like) {
		cards, err := like.Load(s.Like)
		return like.Condense(cards), err
	}
	return filepath.Abs(s.Like)
}

// preload returns the entry for LD_PRELOAD. That list splits at spaces, so in
// a folder with one the loader is left to find the alias by LD_LIBRARY_PATH.
func (l Libraries) preload() string {
	if strings.Contains(string(l), " ") {
		return alias
	}
	return l.Path(Front)
}
