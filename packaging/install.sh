#!/bin/sh
# Usage: packaging/install.sh BUILD PREFIX [NATIVE]
#
# Copies a finished build under PREFIX. No file records PREFIX, so the tree can
# be moved. For a cross-build, the commands of the build NATIVE write the manual
# pages and completions. Run it from the top of the source tree.
set -eu
umask 022

build=$1 prefix=$2 native=${3:-$1}
case $prefix in
'') echo "PREFIX is empty" >&2 && exit 1 ;;
\~ | \~/*) prefix=$HOME${prefix#\~} ;; # some shells leave PREFIX=~/x alone
esac
if [ ! -e "$build/lib/tcpverbs/libtcpverbs.so" ]; then
	echo 'Nothing is built, and go is not on PATH. Run "make" first, as a user who has Go.' >&2
	exit 1
fi
lib=$prefix/lib/tcpverbs share=$prefix/share
if ! mkdir -p "$prefix/bin" "$lib" || [ ! -w "$prefix/bin" ]; then
	echo 'Use "make && sudo make install", or "make install PREFIX=~/.local".' >&2
	exit 1
fi

# install replaces a file, where cp would write into one that programs have mapped.
install -m 644 -t "$lib" "$build/lib/tcpverbs/libibverbs.so.1" "$build"/lib/tcpverbs/libtcpverbs-*.so
ln -sf libibverbs.so.1 "$lib/libibverbs.so"
ln -sf libibverbs.so.1 "$lib/libtcpverbs.so"

mkdir -p "$share/bash-completion/completions" "$share/zsh/site-functions" "$share/fish/vendor_completions.d"
for name in tcpverbs tcpverbs-perf; do
	install -m 755 -t "$prefix/bin" "$build/bin/$name"
	command=$native/bin/$name
	"$command" man "$share/man/man1"
	"$command" completion bash >"$share/bash-completion/completions/$name"
	"$command" completion zsh >"$share/zsh/site-functions/_$name"
	"$command" completion fish >"$share/fish/vendor_completions.d/$name.fish"
done

install -D -m 644 -t "$share/tcpverbs" contrib/wireshark/*.lua packaging/ld.so.preload
find LICENSE ./*.md docs -type f | while read -r file; do
	install -D -m 644 "$file" "$share/doc/tcpverbs/$file"
done

echo "Installed tcpverbs and tcpverbs-perf in $prefix/bin"
