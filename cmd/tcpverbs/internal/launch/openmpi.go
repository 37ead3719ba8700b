package launch

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// choices is what the user has put in Open MPI's parameter files, which a variable of ours would override.
type choices struct {
	parameters map[string]bool
	exports    []string // NAME or NAME=VALUE, from each -x
}

// fileParameters name parameter files, on mpirun's command line or as variables. mpirun sets the first for each rank, after --tune.
var fileParameters = []string{"mca_base_envar_file_prefix", "mca_base_param_file_prefix", "mca_base_param_files", "mca_param_files"}

var (
	// fileOption finds them also in the script of "sh -c", in a command whose words are joined by NULs.
	fileOption = regexp.MustCompile(`[\x00\s](?:--?tune|--?am|` + strings.Join(fileParameters, "|") + `)(?:\x00([^\x00]+)|[\s=]+(?:"([^"]+)"|'([^']+)'|([^\x00\s;&|)]+)))`)

	// statement follows opal/util/keyval in Open MPI 4.1. The groups are a parameter, what -x exports and its value, and a parameter again.
	statement = regexp.MustCompile(`#.*|//.*|/\*(?s:.*?)\*/` +
		`|--?mca[ \t]+([\w.-]+)[ \t]+` + fileValue +
		`|--?x[ \t]+([\w.-]+)(?:[ \t]*=[ \t]*(` + fileValue + `))?` +
		`|([\w.-]+)[ \t]*=.*`)
)

const fileValue = `(?:"[^"\n]*"|'[^'\n]*'|\S+)`

// readChoices reads the files that Open MPI will, when it is started by command.
func readChoices(command []string, getenv func(string) string) choices {
	var lists []string
	for _, name := range fileParameters {
		lists = append(lists, getenv(openMPI+name))
	}
	for _, m := range fileOption.FindAllStringSubmatch(strings.Join(command, "\x00"), -1) {
		lists = append(lists, strings.Join(m[1:], ""))
	}
	c := choices{parameters: map[string]bool{}}
	paths := strings.FieldsFunc(strings.Join(lists, ","), func(r rune) bool { return r == ',' || r == ':' })
	if home := getenv("HOME"); home != "" {
		paths = append(paths, filepath.Join(home, ".openmpi/mca-params.conf"))
	}
	for i := range paths {
		c.read(paths[len(paths)-1-i]) // the first file wins, and so does the last export
	}
	return c
}

// read adds a file's. A pipe is left for Open MPI, which could not read it after us.
func (c *choices) read(path string) {
	const longest = 1 << 20 // another program's --tune may name anything
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return
	}
	f, err := os.Open(path)
	if err != nil {
		return
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, longest)) // Open MPI reports what it cannot read
	for _, m := range statement.FindAllStringSubmatch(string(text), -1) {
		name, value := m[2], m[3]
		if len(value) > 1 && value[0] == value[len(value)-1] && strings.ContainsAny(value[:1], `"'`) {
			value = value[1 : len(value)-1]
		}
		switch {
		case name == "":
			c.parameters[m[1]+m[4]] = true
		case m[3] == "":
			c.exports = append(c.exports, name)
		default:
			c.exports = append(c.exports, name+"="+value)
		}
	}
}
