package api

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// layers are those of docs/architecture.md, from the top. A package belongs to the longest name that it starts with.
var layers = [][]string{
	{"api", "bench", "examples", "interop"},
	{"cmd", "internal/testenv"},
	{"provider/cabi"},
	{"provider"},
	{"kmodshim/bridge"},
	{"kmodshim"},
	{"kmodshim/cm/stream", "kmodshim/cm/gsi"},
	{"kmodshim/cm", "kmodshim/greet", "kmodshim/progress", "kmodshim/session"},
	{"kmodshim/host", "kmodshim/congestion", "kmodshim/loss"},
	{"qp/stream", "qp/roce", "qp/raw", "tcpbind", "shmbind", "udpbind", "packetbind"},
	{"qp"},
	{"link", "qp/check"},
	{"qp/mem", "qp/queue"},
	{"ethernet"},
	{"internal"},
	{"framing", "ibpacket", "verbs"},
}

// apart has what a package must not know of, although it lies below.
var apart = map[string]*regexp.Regexp{
	"kmodshim/progress": regexp.MustCompile(`bind\b|^qp/(stream|roce|raw)|^kmodshim/host`),
	"qp/stream":         aids,
	"qp/roce":           aids,
	"qp/raw":            aids,
}

var aids = regexp.MustCompile(`^internal/(inject|trace)|^qp/check`)

func layerOf(t *testing.T, pkg string) (name string, depth int) {
	for i, names := range layers {
		for _, n := range names {
			if strings.HasPrefix(pkg+"/", n+"/") && len(n) > len(name) {
				name, depth = n, i
			}
		}
	}
	require.NotEmpty(t, name, "%s is in no layer", pkg)
	return name, depth
}

// eachSource parses every Go file but the tests.
func eachSource(t *testing.T, visit func(pkg string, file *ast.File)) {
	root := testenv.Root(t)
	require.NoError(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case d.IsDir() && path != root && (d.Name() == "build" || d.Name() == "testdata" || d.Name()[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if pkg, _ := filepath.Rel(root, filepath.Dir(path)); err == nil && pkg != "." {
			visit(pkg, file)
		}
		return err
	}))
}

func TestImportsPointDown(t *testing.T) {
	seen := 0
	eachSource(t, func(pkg string, file *ast.File) {
		from, above := layerOf(t, pkg)
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "github.com/tcpverbs/tcpverbs/")
			if !ours {
				continue
			}
			seen++
			to, below := layerOf(t, imported)
			assert.True(t, to == from || below > above, "%s imports %s, which is not below it", pkg, imported)
			assert.False(t, apart[from] != nil && apart[from].MatchString(imported), "%s must not know of %s", pkg, imported)
		}
	})
	assert.NotZero(t, seen)
}

func TestNoTypeOfTheCoreHasMoreThan70Methods(t *testing.T) {
	methods := map[string]int{}
	eachSource(t, func(pkg string, file *ast.File) {
		for _, decl := range file.Decls {
			if f, ok := decl.(*ast.FuncDecl); ok && f.Recv != nil && (strings.HasPrefix(pkg, "qp") || strings.HasPrefix(pkg, "kmodshim")) {
				receiver := f.Recv.List[0].Type
				if star, ok := receiver.(*ast.StarExpr); ok {
					receiver = star.X
				}
				if name, ok := receiver.(*ast.Ident); ok {
					methods[pkg+"."+name.Name]++
				}
			}
		}
	})
	require.Contains(t, methods, "qp.QP")
	for _, name := range slices.Sorted(maps.Keys(methods)) {
		assert.LessOrEqual(t, methods[name], 70, name)
	}
}
