package interop

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// runProcessCases requires each case of process.c to succeed, and to print what matches its pattern.
func runProcessCases(t *testing.T, env []string, cases map[string]string) {
	program := compile(t, "process.c", "-lrdmacm")
	for name, pattern := range cases {
		t.Run(name, func(t *testing.T) {
			h := testenv.Loopback(t)
			assert.Regexp(t, "^"+pattern+"$", h.Start(h.Verbs(append(env, "TCPVERBS_LOG=warn"), program, name)).Finish())
		})
	}
}

func TestDescriptorsAreTheProgramsOwn(t *testing.T) {
	runProcessCases(t, nil, map[string]string{
		"low_numbers": "", "low_limit": "", "old_kernel": "",
		"close_all": "", "replace_all": "", "closed_channels": "", "reused_number": "", "busy_numbers": "", "soft_limit": "",
	})
}

func TestChildUsesWhatItInherits(t *testing.T) {
	runProcessCases(t, nil, map[string]string{"listed_then_forked": "", "connected_then_forked": "", "inherited": ""})
}

func TestStrictModeBlamesAChildOnlyForItsOwn(t *testing.T) {
	const left = "tcpverbs: strict: the %s with objects left open: 1 CQ, 1 protection domain\n"
	h := testenv.Loopback(t)
	out := h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn", "TCPVERBS_STRICT=1"}, compile(t, "leftovers.c"))).Finish()
	assert.Equal(t, fmt.Sprintf(left+left, "process exits", "device is closed"), out)
}

func TestStrictModeLeavesAGoProgramsObjectsToClose(t *testing.T) {
	h := testenv.Loopback(t)
	assert.Empty(t, h.Start(h.Role([]string{"TCPVERBS_LOG=warn", "TCPVERBS_STRICT=1"}, churnRole, "RC", "1")).Finish())
}

func TestXRCDomainKeepsItsFile(t *testing.T) {
	h := testenv.Loopback(t)
	h.Start(h.Verbs(nil, compile(t, "xrcfile.c"), filepath.Join(t.TempDir(), "domain"))).Finish()
}

func TestLimitsNeverEndTheProcess(t *testing.T) {
	const cannot, full = `tcpverbs: cannot start the device: `, `tcpverbs: .*(at its limit of memory|no memory for a queue).*ulimit -v.*\n`
	runProcessCases(t, nil, map[string]string{
		"few_addresses":     `(` + cannot + `.*ulimit -v.*\n)+(tcpverbs: the (process is at|device is waiting).*\n)*`,
		"little_data":       `(` + cannot + `.*ulimit -d.*\n)+`,
		"few_descriptors":   `(tcpverbs: .*too many open files.*\n)+`,
		"no_threads":        cannot + `.*ulimit -u.*\n`,
		"addresses_run_out": full,
		"data_runs_out":     full,
		"threads_run_out":   "",
	})
}

func TestObjectsSurviveCollections(t *testing.T) {
	runProcessCases(t, nil, map[string]string{"collections": ""})
}

func TestGoVariablesAreTheProgramsOwn(t *testing.T) {
	program := compile(t, "process.c", "-lrdmacm")
	for _, variable := range []string{"GOGC=off", "GOMEMLIMIT=lots", "GODEBUG=gctrace=1,cgocheck=2"} {
		h := testenv.Loopback(t)
		assert.Empty(t, h.Start(h.Verbs([]string{"TCPVERBS_LOG=warn"}, "env", variable, program, "collections")).Finish(), variable)
	}
}
