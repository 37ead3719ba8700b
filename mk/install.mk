# Installing, packaging and cross-building.

PREFIX ?= /usr/local
RELEASE = $(shell sed -n 's/^const Release = "\(.*\)"/\1/p' internal/version/version.go)

.PHONY: install deb arm64 test-arm64 check-install

# Under sudo, Go is often not on PATH; then what "make" has built is installed.
install: export PREFIX := $(PREFIX)
install: ## install a tree that can be moved, under PREFIX (/usr/local)
	@if command -v $(GO) >/dev/null; then scripts/install-packages build && $(MAKE) all; fi
	@packaging/install.sh $(BUILD) "$$DESTDIR$$PREFIX"

deb: ## leave a Debian package in build/
	@scripts/install-packages build
	@$(MAKE) all
	@GO='$(GO)' packaging/deb.sh $(BUILD) $(RELEASE)

arm64: ## cross-build the commands and the libraries into build/arm64/
	@[ "$$(uname -m)" = aarch64 ] || scripts/install-packages build arm64
	GOARCH=arm64 CGO_ENABLED=1 $(MAKE) all BUILD=$(BUILD)/arm64 CC=aarch64-linux-gnu-gcc
	@for file in $(BUILD)/arm64/bin/* $(BUILD)/arm64/lib/tcpverbs/*; do \
		readelf -h $$file | grep -q AArch64 || { echo "$$file is not for arm64"; exit 1; }; \
	done

test-arm64: arm64 ## run the arm64 build's tests under qemu-user
	@scripts/install-packages test test-arm64
	$(GO) mod download
	GO='$(GO)' scripts/test-arm64 $(BUILD)/arm64

check-install: ## try each way of installing the last commit, outside the checkout
	@scripts/install-packages build demo check-install
	@GO='$(GO)' packaging/check.sh
