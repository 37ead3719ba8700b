#!/bin/sh
# Runs the tests that "make gpu-kit" has put beside it, on this machine's GPU. It needs only that driver, and PyTorch.
cd "$(dirname "$0")" || exit
passed=0 failed=0 key=$(mktemp -d)/key
trap 'rm -r "${key%/*}"' EXIT
bin/tcpverbs keygen "$key" >/dev/null

# try NAME ARGUMENT... gives the arguments to "tcpverbs run".
try() {
	name=$1
	shift
	if output=$(timeout 120 bin/tcpverbs run --addr 127.0.0.1 --gpu-direct "$@" 2>&1); then
		passed=$((passed + 1))
		echo "$output" | sed -n "s/.*ratio/$name: &/p"
	else
		failed=$((failed + 1))
		printf '%s FAILED\n%s\n' "$name" "$output"
	fi
}

cases=$(bin/tcpverbs run -- ./gpu) || exit
for link in shm tcp; do
	for case in $cases; do
		try "$case on $link" --local $link -- ./gpu "$case"
	done
	try "speed on $link" --local $link -- ./speed
done
try "transfers with a key" --local tcp --key-file "$key" -- ./gpu transfers
try "transfers across resets" --faults reset:every=5 -- ./gpu transfers
try "transfers with little staging" --gpu-staging 256K -- ./gpu transfers
for expandable in False True; do
	try "tensors with expandable_segments:$expandable" -- env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$expandable python3 tensors.py ./tensors.so
done
echo "$passed passed, $failed failed"
[ $failed = 0 ]
