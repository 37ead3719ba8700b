# The demo, the tests, fuzzing and linting. A target that installs packages
# builds in a second make, which starts once the compiler and headers are there.

PKG ?= ./...
TESTFLAGS ?=
FUZZTIME ?= 10s
FUZZ ?= .
SOAKTIME ?= 10m
# The commits of the releases.
RELEASES := 4c4e4a4f4781eb04d951bd37de2cfd14646effe1 6aedf692680826b244ac0819c2da5a14abc4467a

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= $(BUILD)/tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

sources = $(shell find . -path ./.git -prune -o -path ./$(BUILD) -prune -o -type f $(1) -print)

.PHONY: demo test test-checked test-setup test-conda test-released modules soak fuzz tools lint lint-go lint-python lint-shell

demo: ## set up, build, and run stock perftest over tcpverbs on loopback
	@scripts/install-packages build demo
	@$(MAKE) all
	@scripts/demo $(BIN)/tcpverbs

# -count=1: Go's cache cannot see the programs and libraries that tests run.
test: test-setup ## set up, build, and run every test (PKG=./framing TESTFLAGS=-race)
	TESTENV_BUILT=1 $(GO) test -count=1 -timeout 30m $(TESTFLAGS) $(PKG)

test-setup:
	@scripts/install-packages build demo test
	@$(MAKE) all $(BUILD)/tools/tgt modules

# Tests have no network, and one follows the manual's "go mod tidy", which needs more than a build does:
# the modules of our dependencies' own tests. Tidying a copy of go.mod fetches those.
modules:
	@mkdir -p $(BUILD)/modules && cp go.mod go.sum $(BUILD)/modules
	$(GO) mod tidy -modfile=$(BUILD)/modules/go.mod

# Unpacked, because installing it would start a service. Without it one test skips.
$(BUILD)/tools/tgt:
	-mkdir -p $@.tmp && cd $@.tmp && apt-get -qq download tgt 2>/dev/null && dpkg -x tgt_*.deb . && mv ../tgt.tmp ../tgt

test-conda: ## run conda-forge's newer rdma-core, UCX, libfabric, MPICH and Open MPI (needs micromamba)
	@command -v micromamba >/dev/null || { echo "This needs micromamba."; exit 1; }
	@scripts/install-packages build demo test
	@$(MAKE) all $(BUILD)/conda/bin/mpiexec $(BUILD)/conda-openmpi/bin/mpiexec $(BUILD)/conda-cuda/targets
	TESTENV_BUILT=1 $(GO) test -count=1 -timeout 30m -tags conda -run Conda ./interop

# One environment has room for one MPI.
$(BUILD)/conda/bin/mpiexec: MPI := mpich
$(BUILD)/conda-openmpi/bin/mpiexec: MPI := 'openmpi>=5'
$(BUILD)/conda/bin/mpiexec $(BUILD)/conda-openmpi/bin/mpiexec:
	micromamba create -qy -p '$(abspath $(@D)/..)' --override-channels -c conda-forge rdma-core ucx 'libfabric>=2' $(MPI)

# For cuda.h alone.
$(BUILD)/conda-cuda/targets:
	micromamba create -qy -p '$(abspath $(@D))' --override-channels -c conda-forge --no-deps cuda-cudart-dev_linux-64

# The programs of interop that are not ours. Ours misuse the device on purpose.
STOCK_TESTS := ReliablePrograms|OtherTransports|ConnectionManagerPrograms|Multicast|AddressFamilies|UCX|Libfabric|OpenMPI|MPICH
STOCK_TESTS := $(STOCK_TESTS)|QEMU|ISER|Gloo|Fio|Qperf|Rsocket|Librpma|(Copy|Value|cached)Example|PerftestOnRaw

test-checked: test-setup ## run the stock programs under the check, which must report no error
	TESTENV_CHECK=1 TESTENV_BUILT=1 $(GO) test -count=1 -timeout 60m -run '($(STOCK_TESTS))' $(TESTFLAGS) ./interop

test-torch: ## run PyTorch RPC on its ibv transport (a large install)
	@scripts/install-packages build demo test test-torch
	@$(MAKE) all
	TESTENV_BUILT=1 $(GO) test -count=1 -tags torch -run Torch ./interop

test-kernel: ## test beside the kernel's own RDMA device and dma-buf exporter, in a QEMU guest
	@scripts/install-packages build demo test test-kernel
	@$(MAKE) all
	scripts/in-guest --prepare
	TESTENV_BUILT=1 $(GO) test -count=1 -tags kernel -run Kernel ./interop

test-released: ## run stock programs between this build and each release, both ways
	@scripts/install-packages build demo test
	@$(MAKE) all $(RELEASES:%=$(BUILD)/releases/%/built)
	TESTENV_BUILT=1 $(GO) test -count=1 -tags released -run Released ./interop

# With this build's profile, the standard library is not compiled again.
$(BUILD)/releases/%/built:
	@git cat-file -e '$*^{commit}' || { echo "This needs a clone with the commit $*: try git fetch --unshallow."; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)
	git archive $* | tar -xC $(@D)
	GOFLAGS="$$GOFLAGS -buildvcs=false" $(MAKE) -C $(@D) all PROFILE='$(abspath $(PROFILE))'
	@touch $@

soak: ## run checked traffic under random faults for SOAKTIME (10m)
	@scripts/install-packages build demo test
	@$(MAKE) all
	TESTENV_BUILT=1 $(GO) test -count=1 -timeout 0 -v -run Soak ./interop -soak $(SOAKTIME)

fuzz: ## run every fuzz target for FUZZTIME each (FUZZ=PATTERN picks some)
	@GO='$(GO)' scripts/fuzz '$(FUZZTIME)' '$(FUZZ)'

lint: ## set up, and check the Go, the Python and the shell scripts
	@scripts/install-packages build lint
	@$(MAKE) lint-go lint-python lint-shell

tools: $(GOLANGCI_LINT) $(APIDIFF)

lint-go: $(GOLANGCI_LINT)
	$(GO) mod tidy -diff
	$(GOLANGCI_LINT) run --build-tags dist,conda,released,kernel,torch ./...

# One file at a time: they are separate programs, and may share a name.
lint-python:
	for file in $(call sources,-name '*.py'); do \
		/usr/bin/python3 -m mypy --strict --cache-dir $(BUILD)/mypy $$file || exit 1; \
	done

lint-shell:
	shellcheck .ci/run $(call sources,\( -name '*.sh' -o -path './scripts/*' -perm -u+x \))

$(BUILD)/tools/golangci-lint-%/golangci-lint:
	GOBIN='$(abspath $(@D))' $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$*
