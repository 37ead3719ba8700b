#!/bin/sh
# Usage: packaging/deb.sh BUILD VERSION
#
# Makes a Debian package of a finished build. The libraries go in a folder that
# the loader does not search, so the system's libibverbs stays in charge of
# every program but those that "tcpverbs run" starts.
set -eu
umask 022

build=$1 version=$2 go=${GO:-go}
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

packaging/install.sh "$build" "$root/usr" >/dev/null
strip --strip-debug "$root"/usr/bin/* "$root/usr/lib/tcpverbs/libibverbs.so.1" "$root/usr/lib/tcpverbs/libtcpverbs-engine.so"
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
gzip -9n "$root"/usr/share/man/man1/*

# The binaries hold Go's library and other modules, whose licences go with them.
{
	cat LICENSE
	{
		echo "Go $("$go" env GOROOT)"
		"$go" list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/... | sort -u
	} | while read -r module dir; do
		printf '\n==== %s ====\n\n' "$module"
		find "$dir/" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' \) -exec cat {} +
	done
} >"$root/usr/share/doc/tcpverbs/copyright"

arch=$(dpkg --print-architecture)
glibc=$(objdump -p "$root"/usr/lib/tcpverbs/* | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
mkdir "$root/DEBIAN"
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
sed -e "s/@VERSION@/$version/" -e "s/@ARCH@/$arch/" -e "s/@GLIBC@/$glibc/" \
	-e "s/@SIZE@/$(du -sk "$root/usr" | cut -f 1)/" packaging/control >"$root/DEBIAN/control"

package=$build/tcpverbs_${version}_$arch.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >/dev/null
echo "Made $package. Install it with: sudo apt install ./$package"
