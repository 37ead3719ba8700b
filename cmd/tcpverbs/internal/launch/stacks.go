package launch

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/tcpverbs/tcpverbs/internal/settings"
)

const openMPI = "OMPI_MCA_"

// Stacks returns the variables that make MPI and UCX use the device, less those that the user has
// set, here or in a file that command names. None draws a warning from a stack that does not know it,
// or takes away a way of running. With sameHost, ranks of one host use the device too.
//
// MPICH, UCX and libfabric need none to use it between hosts.
func Stacks(loader []Variable, command []string, sameHost, gpuDirect bool, lookup func(string) (string, bool)) []Variable {
	vars := []Variable{
		// Debian's configuration leaves UCX out, and Open MPI takes it only for Mellanox's cards.
		// There is no "all", so the first leaves out a component that is never the one chosen.
		{openMPI + "pml", "^v"}, {openMPI + "osc", "^pt2pt"},
		{openMPI + "pml_ucx_tls", "any"}, {openMPI + "pml_ucx_devices", "any"},
	}
	if sameHost {
		vars = append(vars, Variable{"UCX_TLS", "rc_verbs,ud_verbs,self"}, Variable{"MPIR_CVAR_NOLOCAL", "1"})
	}
	if gpuDirect { // NCCL takes that path only for a card that is near the GPU on the PCI bus
		vars = append(vars, Variable{"NCCL_NET_GDR_LEVEL", "SYS"})
	}
	getenv := func(name string) string { value, _ := lookup(name); return value }
	chosen, names := readChoices(command, getenv), forwarded(slices.Concat(loader, vars))
	if len(names) > 0 {
		vars = append(vars,
			// Unlike mca_base_env_list, these two can be combined with -x. Open MPI 4 keeps the -x of files in the first.
			Variable{openMPI + "mca_base_env_list_internal", strings.Join(slices.Concat(names, chosen.exports), ";")},
			// Open MPI 5 asks PMIx, whose own default is the first two.
			Variable{"PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*," + strings.Join(names, ",")},
		)
	}
	return slices.DeleteFunc(vars, func(v Variable) bool {
		synonym := strings.Replace(v.Name, "pml_ucx_", "opal_common_ucx_", 1)
		return slices.ContainsFunc([]string{v.Name, synonym}, func(name string) bool {
			_, set := lookup(name)
			return set || chosen.parameters[strings.TrimPrefix(name, openMPI)]
		})
	})
}

// forwarded lists what Open MPI is to pass to ranks on other hosts, beyond its own variables.
func forwarded(vars []Variable) []string {
	var names []string
	for _, v := range vars {
		switch {
		case strings.HasPrefix(v.Name, openMPI):
		case v.Name == "LD_LIBRARY_PATH" && !strings.Contains(v.Value, " "): // see preload
		case v.Name == settings.Prefix+"ADDR" && HasAddress(v.Value):
		default:
			names = append(names, v.Name)
		}
	}
	return names
}

// HasAddress reports whether a value of the setting "addr" has an IP address, which holds on one host only.
func HasAddress(list string) bool {
	return slices.ContainsFunc(strings.Split(list, ","), func(s string) bool {
		_, err := netip.ParseAddr(s)
		return err == nil
	})
}
