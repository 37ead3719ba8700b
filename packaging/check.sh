#!/bin/sh
# Tries each way of installing the last commit: make install, make deb,
# go install, and importing the module. Nothing outside a temporary folder
# changes, and nothing runs with privileges. NFPM is the path of that tool.
set -eu
umask 022

go=${GO:-go} source=$PWD
module=$("$go" list -m)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
export TCPVERBS_ADDR=127.0.0.1

if [ "$(id -u)" = 0 ]; then
	# Builds keep root's files, and so its Go cache, but lose its powers.
	builder() { unshare --user --map-user=1000 --map-group=1000 "$@"; }
	user() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }
else
	builder() { "$@"; }
	user() { "$@"; }
fi

fail() {
	echo "FAIL: $*" >&2
	exit 1
}

# says TEXT COMMAND...: the command succeeds and prints TEXT.
says() {
	text=$1
	shift
	"$@" >out 2>&1 </dev/null && grep -qF -- "$text" out && return
	cat out >&2
	fail "wanted success and \"$text\" from: $*"
}

# try_tree PREFIX: both commands work, and their pages and completions are there.
try_tree() {
	for name in tcpverbs tcpverbs-perf; do
		says "$name version" user "$1/bin/$name" --version
		says "$name.1" user ls "$1/share/man/man1"
		says "__start_$name" user cat "$1/share/bash-completion/completions/$name"
	done
	says 'stock perftest over TCP' user ./demo "$1/bin/tcpverbs"
	says p99 user "$1/bin/tcpverbs-perf" send_lat -n 200 --verify
}

git clone -q "$source" clone
cp clone/scripts/demo clone/bench/profile/engine.pgo .
says Installed builder make -C clone install PREFIX="$work/first"
says tcpverbs_ builder make -C clone deb NFPM="$NFPM"
mv clone/build/*.deb tcpverbs.deb

# A module proxy in a folder stands in for a published version.
version=v0.0.1 versions=$work/proxy/$module/@v
mkdir -p "$versions"
git -C clone archive --format=zip --prefix="$module@$version/" -o "$versions/$version.zip" HEAD
cp clone/go.mod "$versions/$version.mod"
echo "{\"Version\":\"$version\"}" >"$versions/$version.info"
echo "$version" >"$versions/list"
mkdir outside
cp clone/packaging/testdata/outside.go outside/
rm -rf clone

echo "make install: a tree that was moved, with no checkout"
mv first "moved tree"
try_tree "$work/moved tree"

echo "make deb"
says 'Inst tcpverbs' apt-get install --simulate --reinstall ./tcpverbs.deb

echo "go install"
GOPROXY=file://$work/proxy,file://$("$go" env GOMODCACHE)/cache/download,$("$go" env GOPROXY)
GOFLAGS="$("$go" env GOFLAGS) -modcacherw -trimpath -pgo=$work/engine.pgo" # as make has already compiled the standard library
export GOPROXY GOFLAGS GOSUMDB=off GOMODCACHE="$work/modules" GOBIN="$work/go/bin" CGO_ENABLED=0
builder "$go" install "$module/cmd/...@$version" 2>out || fail "go install: $(cat out)"
says p99 user go/bin/tcpverbs-perf send_lat -n 200 --verify
if user go/bin/tcpverbs run -- true 2>out; then fail "tcpverbs ran without its libraries"; fi
grep -qF "make install PREFIX=$work/go" out || fail "no advice on the missing libraries: $(cat out)"

echo "a module that imports provider"
printf 'module outside\n\nrequire %s %s\n' "$module" "$version" >outside/go.mod
builder "$go" build -C outside -mod=mod -o program . 2>out || fail "go build: $(cat out)"
says 'received "hello"' user outside/program

echo "every way of installing works"
