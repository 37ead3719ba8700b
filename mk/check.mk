# The demo, the tests, fuzzing and linting. A target that installs packages
# builds in a second make, which starts once the compiler and headers are there.

PKG ?= ./...
TESTFLAGS ?=
FUZZTIME ?= 10s
FUZZ ?= .
SOAKTIME ?= 10m
# The commit of the last release.
RELEASED := 4c4e4a4f4781eb04d951bd37de2cfd14646effe1

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= $(BUILD)/tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

sources = $(shell find . -path ./.git -prune -o -path ./$(BUILD) -prune -o -type f $(1) -print)

.PHONY: demo test test-conda test-released soak fuzz tools lint lint-go lint-python lint-shell

demo: ## set up, build, and run stock perftest over tcpverbs on loopback
	@scripts/install-packages build demo
	@$(MAKE) all
	@scripts/demo $(BIN)/tcpverbs

# -count=1: Go's cache cannot see the programs and libraries that tests run.
test: ## set up, build, and run every test (PKG=./framing TESTFLAGS=-race)
	@scripts/install-packages build demo test
	@$(MAKE) all $(BUILD)/tools/tgt
	TESTENV_BUILT=1 $(GO) test -count=1 -timeout 30m $(TESTFLAGS) $(PKG)

# Unpacked, because installing it would start a service. Without it one test skips.
$(BUILD)/tools/tgt:
	-mkdir -p $@.tmp && cd $@.tmp && apt-get -qq download tgt 2>/dev/null && dpkg -x tgt_*.deb . && mv ../tgt.tmp ../tgt

test-conda: ## run conda-forge's newer rdma-core, UCX, libfabric and MPICH (needs micromamba)
	@scripts/install-packages build demo test
	@$(MAKE) all
	@if command -v micromamba >/dev/null; then \
		{ [ -x $(BUILD)/conda/bin/mpiexec ] || micromamba create -qy -p $(abspath $(BUILD))/conda --override-channels -c conda-forge rdma-core ucx mpich 'libfabric>=2'; } && \
		TESTENV_BUILT=1 $(GO) test -count=1 -tags conda -run Conda ./interop; \
	else echo "Not run: micromamba is not installed."; fi

test-torch: ## run PyTorch RPC on its ibv transport (a large install)
	@scripts/install-packages build demo test test-torch
	@$(MAKE) all
	TESTENV_BUILT=1 $(GO) test -count=1 -tags torch -run Torch ./interop

test-kernel: ## test beside the kernel's own RDMA device and dma-buf exporter, in a QEMU guest
	@scripts/install-packages build demo test test-kernel
	@$(MAKE) all
	scripts/in-guest --prepare
	TESTENV_BUILT=1 $(GO) test -count=1 -tags kernel -run Kernel ./interop

test-released: ## run stock programs between this build and the last release, both ways
	@scripts/install-packages build demo test
	@$(MAKE) all $(BUILD)/released/$(RELEASED).built
	TESTENV_BUILT=1 $(GO) test -count=1 -tags released -run Released ./interop

# With this build's profile, the standard library is not compiled again.
$(BUILD)/released/%.built:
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
	$(GOLANGCI_LINT) run --build-tags conda,released,kernel,torch ./...

# One file at a time: they are separate programs, and may share a name.
lint-python:
	for file in $(call sources,-name '*.py'); do \
		/usr/bin/python3 -m mypy --strict --cache-dir $(BUILD)/mypy $$file || exit 1; \
	done

lint-shell:
	shellcheck .ci/run $(call sources,\( -name '*.sh' -o -path './scripts/*' -perm -u+x \))

$(BUILD)/tools/golangci-lint-%/golangci-lint:
	GOBIN='$(abspath $(@D))' $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$*
