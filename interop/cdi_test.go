package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/testenv"
)

// "make test-dist" gives such specs to podman.
func TestCDISpecHasTheSettingsAndNothingElseOfTheHost(t *testing.T) {
	h, home := testenv.Loopback(t), t.TempDir()
	require.NoError(t, os.Mkdir(home+"/.openmpi", 0o755))
	require.NoError(t, os.WriteFile(home+"/.openmpi/mca-params.conf", []byte("pml=ob1\n-x SECRET=1\n"), 0o644))
	h.Env = []string{"TCPVERBS_ADDR=192.0.2.7", "TCPVERBS_IO=epoll", "LD_LIBRARY_PATH=/host", "LD_PRELOAD=/host.so", "HOME=" + home}
	spec := func(flags ...string) (env []string, mounts map[string]string) {
		cmd := h.Command(append([]string{testenv.Built(t, "bin/tcpverbs"), "env", "--format", " CDI"}, flags...)...)
		cmd.Dir = home
		out, err := cmd.Output()
		require.NoError(t, err)
		var parsed struct {
			Devices []struct {
				ContainerEdits struct {
					Env    []string
					Mounts []struct{ HostPath, ContainerPath string }
				}
			}
		}
		require.NoError(t, json.Unmarshal(out, &parsed))
		assert.NotRegexp(t, `192\.0\.2\.7|SECRET|"LD_`, string(out))
		edits, mounts := parsed.Devices[0].ContainerEdits, map[string]string{}
		for _, m := range edits.Mounts {
			mounts[m.ContainerPath] = m.HostPath
		}
		return edits.Env, mounts
	}

	env, mounts := spec()
	assert.Subset(t, env, []string{"TCPVERBS_IO=epoll", "OMPI_MCA_pml=^v", "OMPI_MCA_mca_base_env_list_internal=TCPVERBS_IO"})
	assert.Len(t, mounts, 3)
	const key = "a \"key\"\n"
	env, mounts = spec("--no-stack-env", "--addr=eth1", "--trace=/data/job", "--key-file", key+"file")
	assert.ElementsMatch(t, []string{"TCPVERBS_ADDR=eth1", "TCPVERBS_IO=epoll", "TCPVERBS_KEY_FILE=/etc/tcpverbs/cdi.key", "TCPVERBS_TRACE=/data/job"}, env)
	assert.Equal(t, filepath.Join(home, key+"file"), mounts["/etc/tcpverbs/cdi.key"])
	assert.Len(t, mounts, 4)

	card := write(t, "card", "hca_id: mlx5_7\nmax_qp: 77\n")
	env, _ = spec("--no-stack-env", "--like", card)
	require.NoError(t, os.Remove(card))
	inside := testenv.Loopback(t)
	assert.Regexp(t, `(?s)mlx5_7.*max_qp:\s+77\n`, inside.Start(inside.Verbs(env, "ibv_devinfo", "-v")).Finish())

	for flag, want := range map[string]string{"--key-file=" + home: "plain file", "--key-file=/\xff": "UTF-8", "--rate=fast": "--rate", "--format=yaml": "cdi"} {
		p := command(t, h, "tcpverbs", "env", "--format=cdi", flag)
		assert.NotZero(t, p.Wait(), flag)
		assert.Contains(t, p.Output(), want)
	}
}
