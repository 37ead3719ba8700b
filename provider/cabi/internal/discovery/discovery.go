// Package discovery keeps the files that stand for the devices' part of /sys and
// /dev, for programs and scripts that look for them there.
package discovery

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tcpverbs/tcpverbs/internal/fds"
	"github.com/tcpverbs/tcpverbs/internal/like"
	"github.com/tcpverbs/tcpverbs/internal/stat"
	"github.com/tcpverbs/tcpverbs/internal/version"
	"github.com/tcpverbs/tcpverbs/kmodshim/host"
)

// absent in a tree stands for a file that must not be there.
const absent = ""

// Publish returns a folder that stands for / in the devices' paths, with whatever can change at or
// under one of those up to date. All of a user's processes with the same devices share it, so none need remove it.
func Publish(devices []*host.Host, path string) (root string, err error) {
	gpu, subject := devices[0].Settings.GPUDirect, version.String()
	for _, h := range devices {
		subject += fmt.Sprint(" ", h.Addr, h.Iface.Name, h.Iface.Whole)
		if h.Card != nil {
			subject += like.Condense([]*like.Card{h.Card})
		}
	}
	if gpu {
		subject += " gpu-direct"
	} else if path == "/"+symbols {
		return "", errors.ErrUnsupported
	}
	whole := func() tree {
		files := tree{}
		for i, h := range devices {
			files.add(i, h, func(int) bool { return true })
		}
		if gpu {
			maps.Copy(files, gpuDirect)
		}
		return files
	}
	for _, root = range stat.Places(subject) {
		var failure error
		if _, missing := os.Lstat(root); missing != nil {
			all := whole()
			fds.Briefly(func() { failure = all.create(root) })
		}
		if info, _ := os.Lstat(root); info != nil && info.IsDir() && stat.IsOurs(info) { // even if another process was quicker
			files := concerned(devices, root, path)
			fds.Briefly(func() { err = files.update(root, path) })
			if err == nil {
				recent.Store(&publication{devices, root, time.Now()})
			}
			return root, err
		}
		err = errors.Join(err, cmp.Or(failure, os.ErrExist))
	}
	return root, err
}

// concerned returns the files under root that may have changed: of the device that a path names, or of all if it names none.
// Reading the traffic asks every process, so that is done only if wanted.
func concerned(devices []*host.Host, root, path string) tree {
	files, parts := tree{}, strings.Split(path, "/")
	named := func(h *host.Host) bool { return slices.Contains(parts, h.Name) }
	withTraffic := strings.Contains(path, "counters") || strings.HasSuffix(filepath.Clean(path), "/ports/1")
	for i, h := range devices {
		if !named(h) && slices.ContainsFunc(devices, named) {
			continue
		}
		var filled []os.DirEntry
		fds.Briefly(func() { filled, _ = os.ReadDir(filepath.Join(root, portFolder(i, h), "gid_attrs/types")) })
		files.add(i, h, func(index int) bool {
			name := strconv.Itoa(index)
			return slices.ContainsFunc(filled, func(e os.DirEntry) bool { return e.Name() == name })
		})
		if withTraffic {
			files.addCounters(portFolder(i, h), h)
		}
	}
	return files
}

// create makes root appear whole.
func (t tree) create(root string) error {
	draft, err := os.MkdirTemp(filepath.Dir(root), filepath.Base(root)+".")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	for path, line := range t {
		path = filepath.Join(draft, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), write(path, line)); err != nil {
			return err
		}
	}
	return os.Rename(draft, root)
}

func write(path, line string) error {
	if target, isLink := strings.CutPrefix(line, linkTo); isLink {
		return os.Symlink(target, path)
	} else if line == absent {
		return nil
	}
	if err := fds.CheckFileSize(uint64(len(line) + 1)); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(line+"\n"), 0o444)
}

// update replaces the ports' files that have changed: those that asked names, or all if it is above them.
func (t tree) update(root, asked string) (err error) {
	_, wanted, _ := strings.Cut(asked, "/ports/1/")
	for path, line := range t {
		if _, name, ofPort := strings.Cut(path, "/ports/1/"); !ofPort || !strings.HasPrefix(name, wanted) {
			continue
		}
		path = filepath.Join(root, path)
		switch old, _ := os.ReadFile(path); {
		case strings.TrimSuffix(string(old), "\n") == line:
		case line == absent:
			_ = os.Remove(path) // another process may have
		default:
			draft := filepath.Join(root, rand.Text())
			err = errors.Join(err, write(draft, line), os.MkdirAll(filepath.Dir(path), 0o755), os.Rename(draft, path))
		}
	}
	return err
}
