// Package cdi describes tcpverbs to container runtimes, in the JSON of the Container Device Interface.
//
// A spec's variables replace the image's, so it sets none of the loader's. It mounts
// /etc/ld.so.preload instead. glibc reads that after LD_PRELOAD, also in a program whose
// environment was cleared, and musl, which could not load us, never does.
package cdi

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"unicode/utf8"

	"github.com/tcpverbs/tcpverbs/cmd/tcpverbs/internal/launch"
	"github.com/tcpverbs/tcpverbs/internal/diag"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/settings"
)

const (
	// A runtime refuses a version that is newer than itself, and this first one has all that we use.
	version = "0.3.0"
	kind    = "tcpverbs.github.io/rdma"

	// prefix is where the container has the command and the libraries. preloads names them there.
	prefix   = "/usr/local"
	preloads = "share/tcpverbs/ld.so.preload"
)

type spec struct {
	Version string   `json:"cdiVersion"`
	Kind    string   `json:"kind"`
	Devices []device `json:"devices"`
}

type device struct {
	Name  string `json:"name"`
	Edits edits  `json:"containerEdits"`
}

type edits struct {
	Env    []string `json:"env,omitempty"`
	Mounts []mount  `json:"mounts"`
}

type mount struct {
	Host      string   `json:"hostPath"`
	Container string   `json:"containerPath"`
	Options   []string `json:"options"`
}

func readOnly(host, container string) mount {
	return mount{host, container, []string{"bind", "ro", "nosuid", "nodev"}}
}

// Spec returns the spec that gives a container this installation, with each setting that the
// environment shows to be set. With stacks it has the variables for MPI and UCX too.
func Spec(s settings.Settings, stacks bool) (string, error) {
	mounts, err := installation()
	if err != nil {
		return "", err
	}
	if s.KeyFile != "" {
		key, err := filepath.Abs(s.KeyFile)
		if err != nil {
			return "", fmt.Errorf("%s: %w", settings.KeyVariable, err)
		}
		if info, err := os.Stat(key); err == nil && !info.Mode().IsRegular() { // it need not exist yet
			return "", fmt.Errorf("the key %s is mounted in each container, so it must be a plain file", key)
		}
		mounts, s.KeyFile = append(mounts, readOnly(key, settings.ContainerKey)), settings.ContainerKey
	}
	if s.Like != "" { // the container does not have the file
		cards, err := like.Load(s.Like)
		if err != nil {
			return "", fmt.Errorf("TCPVERBS_LIKE: %w", err)
		}
		s.Like = like.Condense(cards)
	}
	if launch.HasAddress(s.Addr) {
		diag.New(s.Log).Warnf("the spec leaves out the address %s, since each container has its own", s.Addr)
		s.Addr = ""
	}
	var vars []launch.Variable
	for _, d := range settings.Definitions() {
		if os.Getenv(d.Variable()) != "" && s.Get(d) != "" {
			vars = append(vars, launch.Variable{Name: d.Variable(), Value: s.Get(d)})
		}
	}
	if stacks { // what the user has chosen for this host's MPI is not for the image's
		vars = append(vars, launch.Stacks(vars, nil, false, s.GPUDirect, func(string) (string, bool) { return "", false })...)
	}
	return encode(mounts, vars)
}

func installation() ([]mount, error) {
	libs, err := launch.Find()
	if err != nil {
		return nil, err
	}
	command, err := os.Executable()
	if err != nil {
		return nil, err
	}
	list := libs.Path("../../" + preloads)
	if _, err := os.Stat(list); err != nil {
		return nil, fmt.Errorf("the installation is not whole: %w", err)
	}
	return []mount{
		readOnly(command, prefix+"/bin/tcpverbs"),
		readOnly(string(libs), prefix+"/lib/tcpverbs"),
		readOnly(list, "/etc/ld.so.preload"),
	}, nil
}

func encode(mounts []mount, vars []launch.Variable) (string, error) {
	e := edits{Mounts: mounts}
	var texts []string
	for _, m := range mounts {
		texts = append(texts, m.Host)
	}
	for _, v := range vars {
		e.Env = append(e.Env, v.Name+"="+v.Value)
	}
	for _, text := range append(texts, e.Env...) {
		if !utf8.ValidString(text) { // the encoder would change it in silence
			return "", fmt.Errorf("%q is not UTF-8, so JSON cannot hold it", text)
		}
	}
	text, err := json.MarshalIndent(spec{version, kind, []device{{"all", e}}}, "", "  ")
	return string(text) + "\n", err
}
