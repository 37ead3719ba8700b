package interop

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

const (
	python      = "/usr/bin/python3" // the one that Debian's modules are for
	pyverbsHome = "/usr/share/doc/rdma-core/tests"
)

// TestPyverbs runs rdma-core's own suite, less its vendor modules. Every test in
// pyverbs-passing.txt must pass, and no other may fail.
func TestPyverbs(t *testing.T) {
	for _, link := range testenv.Links {
		t.Run(link, func(t *testing.T) {
			t.Parallel()
			pyverbs(t, "TCPVERBS_LOCAL="+link, nil)
		})
	}
	t.Run("roce", func(t *testing.T) {
		t.Parallel()
		pyverbs(t, "TCPVERBS_WIRE=roce", regexp.MustCompile(`(?i)xrc|mcast|multicast`))
	})
}

// pyverbs runs it with a setting, under which the tests that lacking matches may skip.
func pyverbs(t *testing.T, setting string, lacking *regexp.Regexp) {
	testenv.Need(t, python, "gunzip")
	if found, _ := filepath.Glob(pyverbsHome + "/test_qp.py*"); len(found) == 0 {
		testenv.Skip(t, "%s is missing; reinstall python3-pyverbs with its documentation", pyverbsHome)
	}
	a, _ := testenv.TwoHosts(t)
	dir := t.TempDir()
	a.Run("sh", "-c", `cd "$1" && cp -r "$2" tests && gunzip tests/*.gz && rm tests/test_mlx5* tests/test_efa* tests/test_cuda*`, "sh", dir, pyverbsHome)
	cmd := a.Verbs([]string{"TCPVERBS_LOG=error", setting}, python, filepath.Join(testenv.Root(t), "interop/testdata/pyverbs_suite.py"))
	cmd.Dir = dir
	suite := a.Start(cmd)
	suite.Patience = 3 * testenv.Patience
	out := suite.Finish()

	outcomes := map[string]string{}
	for _, m := range regexp.MustCompile(`(?m)^outcome (\S+) (.*)$`).FindAllStringSubmatch(out, -1) {
		outcomes[m[1]] = m[2]
		assert.NotEqual(t, "failed", m[2], m[1])
	}
	passing := strings.Fields(read(t, "testdata/pyverbs-passing.txt"))
	require.GreaterOrEqual(t, len(passing), 110)
	for _, name := range passing {
		if lacking == nil || !lacking.MatchString(name) {
			assert.Equal(t, "passed", outcomes[name], name)
		}
	}
}
