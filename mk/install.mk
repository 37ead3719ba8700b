# Installing, packaging and cross-building.

PREFIX ?= /usr/local
RELEASE = $(shell sed -n 's/^const Release = "\(.*\)"/\1/p' internal/version/version.go)
DIST := $(BUILD)/dist

NFPM_VERSION := v2.45.2
NFPM ?= $(BUILD)/tools/nfpm-$(NFPM_VERSION)/nfpm

# Of these, "make" builds the one that is this machine's, and a target of its name builds the other.
ARCHES := amd64 arm64
MACHINE_amd64 := x86_64
MACHINE_arm64 := aarch64
NATIVE := $(if $(filter $(MACHINE_arm64),$(shell uname -m)),arm64,amd64)
CROSS := $(filter-out $(NATIVE),$(ARCHES))
# With "off", a cross-build takes a fraction of the time.
CROSS_PROFILE ?= $(PROFILE)

PACK = GO='$(GO)' NFPM='$(abspath $(NFPM))' VERSION=$(RELEASE) NATIVE=$(BUILD) packaging/pack.sh

.PHONY: install deb dist $(ARCHES) test-arm64 test-dist check-install

# What a container is given by "tcpverbs env --format cdi".
all: $(BUILD)/share/tcpverbs/ld.so.preload $(LIB)/libtcpverbs-dlopen.so

$(BUILD)/share/tcpverbs/ld.so.preload: packaging/ld.so.preload
	install -D -m 644 $< $@

# It is empty. Once it is loaded, a dlopen of "libibverbs.so" finds it by that name, with no
# search path, and dlsym goes on to the front, which it needs.
$(LIB)/libtcpverbs-dlopen.so: $(LIB)/libibverbs.so.1
	$(CC) $(LDFLAGS) -shared -nostdlib -o $@ -Wl,-soname,libibverbs.so,-z,noexecstack,--no-as-needed $<

# Under sudo, Go is often not on PATH; then what "make" has built is installed.
install: export PREFIX := $(PREFIX)
install: ## install a tree that can be moved, under PREFIX (/usr/local)
	@if command -v $(GO) >/dev/null; then scripts/install-packages build && $(MAKE) all; fi
	@packaging/install.sh $(BUILD) "$$DESTDIR$$PREFIX"

deb: ## leave a Debian package in build/
	@scripts/install-packages build
	@$(MAKE) all $(NFPM)
	@STRIP=strip $(PACK) $(BUILD) $(NATIVE) $(BUILD) deb

dist: ## leave tarballs, debs and rpms for amd64 and arm64, and their checksums, in build/dist/
	@scripts/install-packages build
	@$(MAKE) all $(NFPM)
	@$(MAKE) $(CROSS)
	rm -rf $(DIST) && mkdir $(DIST)
	@STRIP=strip $(PACK) $(BUILD) $(NATIVE) $(DIST) tar deb rpm
	@STRIP=$(MACHINE_$(CROSS))-linux-gnu-strip $(PACK) $(BUILD)/$(CROSS) $(CROSS) $(DIST) tar deb rpm
	cd $(DIST) && sha256sum tcpverbs* >SHA256SUMS

tools: $(NFPM)

$(BUILD)/tools/nfpm-%/nfpm:
	GOBIN='$(abspath $(@D))' $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$*

arm64: ## cross-build the commands and the libraries into build/arm64/
$(ARCHES):
	@scripts/install-packages build $(filter $(CROSS),$@)
	GOARCH=$@ CGO_ENABLED=1 $(MAKE) all BUILD=$(BUILD)/$@ CC=$(MACHINE_$@)-linux-gnu-gcc PROFILE=$(CROSS_PROFILE)

test-arm64: arm64 ## run the arm64 build's tests under qemu-user
	@scripts/install-packages test test-arm64
	$(GO) mod download
	GO='$(GO)' scripts/test-arm64 $(BUILD)/arm64

test-dist: dist ## install and run each package, and give podman's containers the device (needs root)
	@scripts/install-packages test test-arm64 test-dist
	NFPM='$(abspath $(NFPM))' TESTENV_BUILT=1 $(GO) test -count=1 -tags dist $(TESTFLAGS) ./packaging

check-install: ## try each way of installing the last commit, outside the checkout
	@scripts/install-packages build demo check-install
	@$(MAKE) $(NFPM)
	@GO='$(GO)' NFPM='$(abspath $(NFPM))' packaging/check.sh
