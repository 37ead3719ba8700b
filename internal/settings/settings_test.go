package settings

import (
	"encoding/base64"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tcpverbs/tcpverbs/internal/diag"
)

// typed maps each setting's plain form to ways in which people write it.
var typed = map[string]map[string][]string{
	"addr": {
		"":             {"", "Auto"},
		"127.0.0.1":    {"LocalHost", " 127.0.0.1\r", "127.0.0.1/8", "::ffff:127.0.0.1", `"127.0.0.1"`},
		"fd00::a":      {"FD00:0::A", "[fd00::a]"},
		"enP1s0":       {"enP1s0"},
		"eth0:1":       {"eth0:1"},
		"all":          {"ALL"},
		"eth0,fd00::a": {"eth0, [FD00::a],", "eth0 fd00::a", `"eth0";"fd00::a"`},
	},
	"ports":    {"100-200": {"100 - 200", "100:200", "100..200", "100–200"}, "1-65535": {"1-65535"}},
	"wire":     {"roce": {"RoCE ", "RoCEv2"}, "tcp": {"TCP", ""}},
	"io":       {"uring": {"URING", "io_uring"}, "epoll": {" Epoll "}, "auto": {""}},
	"local":    {"shm": {"SHM "}, "tcp": {"Tcp"}, "auto": {""}},
	"timeout":  {"30s": {"30", "30 S", "30 seconds", "0.5min"}, "200ms": {"200MS", ".2"}, "1m30s": {"1m 30s"}},
	"log":      {"warn": {"WARNING", ""}, "debug": {"Debug"}},
	"key-file": {"/home/u/My Key": {"~/My Key", " '/home/u/My Key' "}},
	"allow": {
		"":                         {""},
		"10.0.0.0/8,2001:db8::/32": {"10.0.0.0/8, 2001:DB8::/32,", "10.1.2.3/8 2001:db8::/32", `["10.0.0.0/8", "2001:db8::/32"]`, "::ffff:10.0.0.0/104;2001:db8::/32"},
		"192.0.2.7/32,fd00::1/128": {"192.0.2.7,[fd00::1]"},
		"0.0.0.0/0,::/0":           {"0.0.0.0/0,::/0"},
	},
	"cc":          {"bbr": {"BBR "}},
	"multipath":   {"true": {"1", "Yes", "ON"}, "false": {"0", "no", ""}},
	"lanes":       {"4": {"4", " 04\r\n", `"4"`}, "1": {""}},
	"gpu-direct":  {"true": {"On"}, "false": {"0", ""}},
	"gpu-staging": {"16M": {"16m", "16 MiB", "16777216"}},
	"tcp-option":  {"true": {"Yes"}, "false": {"0", ""}},
	"strict":      {"true": {"1", "On"}, "false": {"off", ""}},
	"check":       {"true": {"1", "On"}, "false": {"off", ""}},
	"seed":        {"4711": {" 4711\r", `"04711"`}, "": {""}},
	"ignore":      {"send-buffer,leak": {"Send_Buffer, LEAK", `["send-buffer", "leak"]`}, "": {""}},
	"like":        {"/home/u/my card": {"~/my card", `"/home/u/my card"`}, "": {""}},
	"trace":       {"/home/u/my job": {"~/my job", `"/home/u/my job"`}, "": {""}},
	"faults": {
		"": {"", "None"},
		"drop:1%,retry_exc:after=100,op=read,seed=7": {
			"drop:1% retry_exc:after=100,op=read seed=7", "SEED=7; Drop: 1 %; IBV_WC_RETRY_EXC_ERR: after = 100, op=READ\r\n", `"drop:1%", "retry-exc:after=100:op=read", "seed=0x7"`,
		},
	},
	"rate": {
		"1Gbit":    {"1G", "1gbit", "1 Gbps", "1GBIT", "1gb/s", "1000m", "1000000000", "125MB/s", "125 mbytes/sec"},
		"2500Mbit": {"2.5g"},
		"1048576":  {"1Mibit"},
		"0":        {"0", "none", "0G"},
	},
}

func TestValuesAreReadAsTyped(t *testing.T) {
	t.Setenv("HOME", "/home/u")
	for _, d := range Definitions() {
		require.NotEmpty(t, typed[d.Name], d.Name)
		for want, forms := range typed[d.Name] {
			for _, form := range forms {
				s := Default()
				require.NoError(t, s.Set(d.Variable(), form))
				assert.Equal(t, want, s.Get(d), "%s=%q", d.Name, form)
			}
		}
	}
}

func TestBadValuesAreNamedAndChangeNothing(t *testing.T) {
	for name, values := range map[string][]string{
		"TCPVERBS_ADDR":        {"10.0.0", "10.0.0.256", "10.0.0.1:80", "0.0.0.0", "::", "224.0.0.1", "fd00:::1", "a b/c", "all,eth0", "a-very-long-interface"},
		"TCPVERBS_PORTS":       {"24000", "0-10", "5-5", "9-8", "1-65536", "-1-5", "1-2-3", "24 000-25000"},
		"TCPVERBS_WIRE":        {"udp"},
		"TCPVERBS_IO":          {"poll"},
		"TCPVERBS_TIMEOUT":     {"-1s", "0", "1us", "25h", "soon", "1,5s", "s"},
		"TCPVERBS_LOG":         {"loud"},
		"TCPVERBS_KEY_FILE":    {"", " ", `""`, "'\r'"},
		"TCPVERBS_ALLOW":       {"10/8", "10.0.0.0/33", "10.0.0.0/8,host1", ",", "0.0.0.0", "10.0.0.1-10.0.0.9", "*"},
		"TCPVERBS_CC":          {"bbr cubic", "\x1b[2J"},
		"TCPVERBS_RATE":        {"100", "-1G", "fast", "1e99", "NaN", "inf", "1,5G", "1X", "G", "9999T"},
		"TCPVERBS_MULTIPATH":   {"maybe"},
		"TCPVERBS_LANES":       {"0", "17", "-1", "2.5", "many"},
		"TCPVERBS_GPU_STAGING": {"1", "lots"},
	} {
		for _, value := range values {
			s := Default()
			assert.ErrorContains(t, s.Set(name, value), name+"=", "%q", value)
			assert.Equal(t, Default(), s)
		}
	}
}

func TestFromEnv(t *testing.T) {
	s, err := FromEnv([]string{
		"PATH=/bin", "TCPVERBS_ADDR=lo", "TCPVERBS_PORTS=10-19", "TCPVERBS_IO=epoll", "TCPVERBS_TIMEOUT=2",
		"TCPVERBS_LOG=info", "TCPVERBS_KEY_FILE=a=b", "TCPVERBS_CC=reno", "TCPVERBS_RATE=1k", "TCPVERBS_MULTIPATH=on",
	})
	require.NoError(t, err)
	assert.Equal(t, Settings{
		Addr: "lo", Wire: WireTCP, Ports: PortRange{10, 19}, IO: IOEpoll, Local: LocalAuto, Timeout: 2 * time.Second, Log: diag.Info, KeyFile: "a=b",
		CC: "reno", Rate: 1000, Multipath: true, Lanes: 1, GPUStaging: 64 << 20,
	}, s)

	_, err = FromEnv([]string{"TCPVERBS_KEYFILE=k", "TCPVERBS_IO=x", "TCPVERBS_COLOUR=red"})
	assert.ErrorContains(t, err, `"TCPVERBS_KEYFILE": did you mean TCPVERBS_KEY_FILE?`)
	assert.ErrorContains(t, err, `TCPVERBS_IO="x"`)
	assert.ErrorContains(t, err, `"TCPVERBS_COLOUR": the settings are TCPVERBS_ADDR, `)
}

func TestMisspeltKeyVariables(t *testing.T) {
	for _, name := range []string{
		"tcpverbs_key_file", "Tcpverbs_Key_File", "TCPVERBS_key_file", "TCPVERBS_KEYFILE", "TCP_VERBS_KEY_FILE", "TCPVERBSKEYFILE", "tcpverbs-key-file",
		"TCPVERB_KEY_FILE", "TPCVERBS_KEY", "tcpverbs_key_path", "tcpverbs_tls_key", "tcpverbs_kye_file", "\ufeffTCPVERBS_KEY_FILE", " TCPVERBS_KEY_FILE",
	} {
		assert.True(t, Reads(name), name)
		_, err := FromEnv([]string{name + "=job.key"})
		assert.ErrorContains(t, err, "did you mean TCPVERBS_KEY_FILE?", name)
	}
	for _, name := range []string{"TCPVERBS", "tcpverbs_dir", "tcpverbs_log_file", "KEY_FILE", "TCP_KEY_FILE", "APPTAINERENV_TCPVERBS_KEY_FILE", ""} {
		_, err := FromEnv([]string{name + "=x"})
		assert.NoError(t, err, name)
	}
	_, err := FromEnv([]string{"tcpverbs_key_file=job.key", "TCPVERBS_KEY_FILE=job.key"})
	assert.NoError(t, err, "beside the real one, it is a script's own")
}

func TestAKeyIsNoValueAndIsNotShown(t *testing.T) {
	digits := strings.Repeat("0123456789abcdef", 4)
	key := "tcpverbs-key-v1:" + digits
	for _, form := range []string{
		key, digits, strings.ToUpper(key), "v1:" + digits, key[:50], "# staging/a\n" + key, key[:40] + "\r\n " + key[40:60] + "\n" + key[60:], "~/" + key,
		base64.StdEncoding.EncodeToString([]byte(key)),
	} {
		entries := []string{Prefix + form, "TCPVERBS_KEY=" + form}
		for _, d := range Definitions() {
			entries = append(entries, d.Variable()+"="+form)
		}
		for _, entry := range entries {
			_, err := FromEnv([]string{entry})
			require.Error(t, err, entry)
			assert.NotRegexp(t, "(?i)1234|89ab|MDEy|OjAx", err.Error())
		}
	}
	s := Default()
	assert.NoError(t, s.Set("key-file", "/var/lib/docker/volumes/"+digits+"/job-"+digits[:32]+".key"))
}

// FuzzSet checks that a value is either refused in one clean line, or has a
// plain form that means the same. The commands hand that form to their children.
func FuzzSet(f *testing.F) {
	for name, values := range typed {
		for _, forms := range values {
			for _, form := range forms {
				f.Add(name, form)
			}
		}
	}
	f.Fuzz(func(t *testing.T, name, value string) {
		s := Default()
		if err := s.Set(name, value); err != nil {
			require.Equal(t, Default(), s)
			require.False(t, strings.ContainsFunc(err.Error(), unicode.IsControl), "%q", err)
			return
		}
		d, _ := lookup(name)
		again, err := FromEnv([]string{d.Variable() + "=" + s.Get(d)})
		require.NoError(t, err)
		require.Equal(t, s, again)
	})
}
