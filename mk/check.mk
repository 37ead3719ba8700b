# The demo, the tests, fuzzing and linting. A target that installs packages
# builds in a second make, which starts once the compiler and headers are there.

PKG ?= ./...
TESTFLAGS ?=
FUZZTIME ?= 10s
FUZZ ?= .

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= $(BUILD)/tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

sources = $(shell find . -path ./.git -prune -o -path ./$(BUILD) -prune -o -type f $(1) -print)

.PHONY: demo test fuzz lint lint-go lint-python lint-shell

demo: ## set up, build, and run stock perftest over tcpverbs on loopback
	@scripts/install-packages build demo
	@$(MAKE) all
	@scripts/demo $(BIN)/tcpverbs

# -count=1: Go's cache cannot see the programs and libraries that tests run.
test: ## set up, build, and run every test (PKG=./framing TESTFLAGS=-race)
	@scripts/install-packages build demo test
	@$(MAKE) all
	TESTENV_BUILT=1 $(GO) test -count=1 -timeout 30m $(TESTFLAGS) $(PKG)

fuzz: ## run every fuzz target for FUZZTIME each (FUZZ=PATTERN picks some)
	@GO='$(GO)' scripts/fuzz '$(FUZZTIME)' '$(FUZZ)'

lint: ## set up, and check the Go, the Python and the shell scripts
	@scripts/install-packages build lint
	@$(MAKE) lint-go lint-python lint-shell

lint-go: $(GOLANGCI_LINT)
	$(GO) mod tidy -diff
	$(GOLANGCI_LINT) run ./...

# One file at a time: they are separate programs, and may share a name.
lint-python:
	for file in $(call sources,-name '*.py'); do \
		/usr/bin/python3 -m mypy --strict --cache-dir $(BUILD)/mypy $$file || exit 1; \
	done

lint-shell:
	shellcheck .ci/run $(call sources,\( -name '*.sh' -o -path './scripts/*' -perm -u+x \))

$(BUILD)/tools/golangci-lint-%/golangci-lint:
	GOBIN='$(abspath $(@D))' $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$*
