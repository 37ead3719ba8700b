package testenv

import "os"

// A Glibc is an environment of conda-forge's with a sysroot and rdma-core. "make test-glibc" makes them.
type Glibc string

// OtherGlibc is the one that CompileC builds for, or "" for the system's.
var OtherGlibc = Glibc(os.Getenv("TESTENV_GLIBC"))

func (g Glibc) sysroot() string { return string(g) + "/x86_64-conda-linux-gnu/sysroot" }

// Loader returns the path of its dynamic loader.
func (g Glibc) Loader() string { return g.sysroot() + "/lib64/ld-linux-x86-64.so.2" }

// Path returns the folders of its libraries, as the loader takes them.
func (g Glibc) Path() string { return g.sysroot() + "/lib64:" + string(g) + "/lib" }

// sysrootFlags give a program the other glibc's headers, loader and libraries. Its children keep the system's.
func sysrootFlags() []string {
	g := OtherGlibc
	if g == "" {
		return nil
	}
	return []string{
		"--sysroot=" + g.sysroot(), "-B" + g.sysroot() + "/usr/lib64", "-idirafter", "/usr/include",
		"-L" + g.sysroot() + "/usr/lib64", "-L" + string(g) + "/lib",
		"-Wl,--dynamic-linker=" + g.Loader(), "-Wl,--disable-new-dtags,-rpath," + g.Path(), "-Wl,--no-as-needed", "-ldl", "-Wl,--as-needed",
	}
}
