#!/bin/sh
# Usage: packaging/pack.sh BUILD ARCH OUT FORMAT...
#
# Lays out a finished build as "make install" does, and leaves it in the folder
# OUT in each FORMAT: tar, deb or rpm. mk/install.mk gives it GO, NFPM, VERSION,
# STRIP, and NATIVE, which is the build for this machine.
set -eu
umask 022

build=$1 ARCH=$2 out=$(realpath "$3") description=$PWD/packaging/nfpm.yaml
shift 3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
name=tcpverbs-$VERSION-linux-$ARCH
tree=$work/$name

# Every date in a package is the last commit's, so that the same build packs to the same bytes.
: "${SOURCE_DATE_EPOCH:=$(git log -1 --format=%ct 2>/dev/null || date +%s)}"
export ARCH VERSION SOURCE_DATE_EPOCH

packaging/install.sh "$build" "$tree" "$NATIVE" >/dev/null
find "$tree/bin" "$tree/lib" -type f -exec "$STRIP" --strip-debug {} +

# The binaries hold Go's library and other modules, whose licences go with them.
modules=$(GOARCH=$ARCH "$GO" list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/...)
{
	cat LICENSE
	printf 'Go %s\n%s\n' "$("$GO" env GOROOT)" "$modules" | LC_ALL=C sort -u | while read -r module dir; do
		printf '\n==== %s ====\n\n' "$module"
		find "$dir/" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' \) -exec cat {} +
	done
} >"$tree/share/doc/tcpverbs/copyright"

cd "$tree"
for format; do
	case $format in
	tar)
		tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -czf "$out/$name.tar.gz" "$name"
		echo "created tarball: $out/$name.tar.gz"
		;;
	*)
		cp -al . "$work/$format"
		gzip -9nf "$work/$format"/share/man/man1/*
		find "$work/$format" -exec touch -hd "@$SOURCE_DATE_EPOCH" {} +
		(cd "$work/$format" && "$NFPM" package --config "$description" --packager "$format" --target "$out")
		;;
	esac
done
