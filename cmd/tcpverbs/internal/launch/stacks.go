package launch

import (
	"bufio"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

const openMPI = "OMPI_MCA_"

// Stacks returns the variables that make MPI and UCX use the device, less those that the user has
// set. None draws a warning from a stack that does not know it, or takes away a way of running.
// With sameHost, ranks of one host use the device too.
//
// MPICH, UCX and libfabric need none to use it between hosts.
func Stacks(loader []Variable, sameHost bool, lookup func(string) (string, bool)) []Variable {
	vars := []Variable{
		// Debian's configuration leaves UCX out, and Open MPI takes it only for Mellanox's cards.
		// There is no "all", so the first leaves out a component that is never the one chosen.
		{openMPI + "pml", "^v"}, {openMPI + "osc", "^pt2pt"},
		{openMPI + "pml_ucx_tls", "any"}, {openMPI + "pml_ucx_devices", "any"},
	}
	if sameHost {
		vars = append(vars, Variable{"UCX_TLS", "rc_verbs,ud_verbs,self"}, Variable{"MPIR_CVAR_NOLOCAL", "1"})
	}
	vars = append(vars, Variable{openMPI + "mca_base_env_list_internal", forwarded(slices.Concat(loader, vars))})
	home, _ := lookup("HOME")
	chosen := parametersIn(filepath.Join(home, ".openmpi/mca-params.conf"))
	return slices.DeleteFunc(vars, func(v Variable) bool {
		_, set := lookup(v.Name)
		return set || chosen[strings.TrimPrefix(v.Name, openMPI)]
	})
}

// forwarded lists what Open MPI is to pass to ranks on other hosts, beyond its own variables. Unlike
// mca_base_env_list, the parameter that takes the list can be combined with -x.
func forwarded(vars []Variable) string {
	var names []string
	for _, v := range vars {
		switch {
		case strings.HasPrefix(v.Name, openMPI):
		case v.Name == "LD_LIBRARY_PATH" && !strings.Contains(v.Value, " "): // see preload
		case v.Name == settings.Prefix+"ADDR" && slices.ContainsFunc(strings.Split(v.Value, ","), isAddress):
		default:
			names = append(names, v.Name)
		}
	}
	return strings.Join(names, ";")
}

func isAddress(s string) bool {
	_, err := netip.ParseAddr(s)
	return err == nil
}

// parametersIn returns the names that one of Open MPI's parameter files sets, if there is that file.
func parametersIn(path string) map[string]bool {
	names := map[string]bool{}
	if f, err := os.Open(path); err == nil {
		defer f.Close()
		for lines := bufio.NewScanner(f); lines.Scan(); {
			name, _, _ := strings.Cut(strings.TrimPrefix(lines.Text(), "\ufeff"), "=")
			names[strings.TrimSpace(name)] = true
		}
	}
	return names
}
