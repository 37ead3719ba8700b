// Package discovery writes the files that stand for the device's part of /sys and
// /dev, for programs and scripts that look for it there.
package discovery

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/tcpverbs/tcpverbs/internal/version"
	"github.com/tcpverbs/tcpverbs/verbs"
)

// Device is what the files describe.
type Device struct {
	Name string
	GID  verbs.GID
	Attr verbs.DeviceAttr
}

// files maps each path to its one line. There is no gid_attrs/types: UCX, on
// reading "RoCE v2" there, will not talk across subnets.
func (d Device) files() map[string]string {
	device := "sys/class/infiniband/" + d.Name + "/"
	port, uverbs := device+"ports/1/", "sys/class/infiniband_verbs/"
	guid := inFours(fmt.Sprintf("%016x", d.Attr.GUID))
	return map[string]string{
		device + "node_type":        "1: CA",
		device + "node_desc":        "tcpverbs",
		device + "node_guid":        guid,
		device + "sys_image_guid":   guid,
		device + "fw_ver":           version.String(),
		device + "parent":           d.Attr.Interface,
		device + "device/numa_node": "-1",
		device + "device/net/" + d.Attr.Interface + "/dev_port": "0",
		device + "device/infiniband_verbs/uverbs0/ibdev":        d.Name,
		port + "state":             "4: ACTIVE",
		port + "phys_state":        "5: LinkUp",
		port + "link_layer":        "Ethernet",
		port + "rate":              fmt.Sprintf("%g Gb/sec", float64(d.Attr.SpeedMbps)/1000),
		port + "lid":               fmt.Sprintf("%#x", d.GID.LID()),
		port + "lid_mask_count":    "0",
		port + "pkeys/0":           "0xffff",
		port + "gids/0":            inFours(fmt.Sprintf("%x", d.GID[:])),
		port + "gid_attrs/ndevs/0": d.Attr.Interface,
		uverbs + "abi_version":     "6",
		uverbs + "uverbs0/ibdev":   d.Name,
	}
}

// inFours puts a colon between each four digits.
func inFours(digits string) string {
	var groups []string
	for ; digits != ""; digits = digits[4:] {
		groups = append(groups, digits[:4])
	}
	return strings.Join(groups, ":")
}

// Publish returns a folder that stands for / in the device's paths. It is named
// after its contents, so that all of a user's processes with the same device share
// it and none need remove it.
func Publish(d Device) (string, error) {
	files := d.files()
	name := fmt.Sprintf("tcpverbs-%d-%.8x", os.Geteuid(), sha256.Sum256(fmt.Append(nil, files)))
	var failures error
	for _, parent := range []string{os.Getenv("XDG_RUNTIME_DIR"), "/dev/shm", os.TempDir()} {
		if !filepath.IsAbs(parent) {
			continue
		}
		root := filepath.Join(parent, name)
		if isOurs(root) {
			return root, nil
		}
		err := write(root, files)
		if isOurs(root) { // even if another process was quicker
			return root, nil
		}
		failures = errors.Join(failures, err)
	}
	return "", failures
}

// isOurs keeps another user from planting a folder under the name.
func isOurs(root string) bool {
	info, err := os.Lstat(root)
	return err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}

// write makes root appear whole, or not at all.
func write(root string, files map[string]string) error {
	draft, err := os.MkdirTemp(filepath.Dir(root), filepath.Base(root)+".")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	place := func(path string) string {
		path = filepath.Join(draft, path)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755))
		return path
	}
	for path, line := range files {
		failure := os.WriteFile(place(path), []byte(line+"\n"), 0o444)
		err = errors.Join(err, failure)
	}
	for _, node := range []string{"uverbs0", "rdma_cm"} {
		failure := os.Symlink(os.DevNull, place("dev/infiniband/"+node))
		err = errors.Join(err, failure)
	}
	if err != nil {
		return err
	}
	return os.Rename(draft, root)
}
