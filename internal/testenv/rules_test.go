package testenv_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// starters are the calls by which tests start a program on the device, or a test.
var starters = []string{"Verbs", "run", "runAll", "serve", "dial", "mpirun", "mpirunOn", "startPerf", "newJob", "newLocalJob", "Check"}

// repeats returns where a file calls one of the starters from inside the condition of a wait.
func repeats(t *testing.T, path string, source any) (places []string) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, path, source, parser.SkipObjectResolution)
	require.NoError(t, err)
	for wait, name := range calls(file) {
		if strings.HasPrefix(name, "Eventually") {
			for call, name := range calls(wait) {
				if slices.Contains(starters, name) {
					places = append(places, files.Position(call.Pos()).String())
				}
			}
		}
	}
	return places
}

// calls returns those under root, each with the last word of what it calls.
func calls(root ast.Node) map[*ast.CallExpr]string {
	all := map[*ast.CallExpr]string{}
	for node := range ast.Preorder(root) {
		if call, ok := node.(*ast.CallExpr); ok {
			switch called := call.Fun.(type) {
			case *ast.Ident:
				all[call] = called.Name
			case *ast.SelectorExpr:
				all[call] = called.Sel.Name
			}
		}
	}
	return all
}

func TestNoTestRunsAProgramAgainUntilItPasses(t *testing.T) {
	require.Equal(t, []string{"sample:1:71"}, repeats(t, "sample", `package p; func f() { testenv.Eventually(t, "x", func() bool { return d.dial(a, b).Wait() == 0 }) }`))
	root := testenv.Root(t)
	require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if path == filepath.Join(root, "build") || path == filepath.Join(root, ".git") {
			return filepath.SkipDir
		}
		if strings.HasSuffix(path, "_test.go") {
			assert.Empty(t, repeats(t, path, nil), "a wait may only look; start the program once, outside it")
		}
		return err
	}))
}
