# The same libraries under the oldest glibc that they are for, and the newest that conda-forge has.

GLIBCS := 2.28 2.39
OLDEST_RDMA_CORE := 28.9
GLIBC_TESTS := Glibc|SignalsAndThreads|FloatingPoint|LivingInAnothersProcess|DescriptorsAre|ChildUses|ConnectionManagerCases|EndsAtOnce|LoadingInAnyWay
# What needs the system's own libraries or interpreters.
GLIBC_SKIPS := LivingInAnothersProcess/(a_Go|Python)

.PHONY: test-glibc test-glibc-arm64

test-glibc: ## run the tests of signals, forks, threads, rdma_cm and loading under glibc 2.28 and 2.39 (needs micromamba)
	@command -v micromamba >/dev/null || { echo "This needs micromamba."; exit 1; }
	@scripts/install-packages build demo test
	@$(MAKE) all $(GLIBCS:%=$(BUILD)/glibc-%/bin/rping) $(BUILD)/glibc-2.17/conda-meta
	for version in $(GLIBCS); do \
		TESTENV_GLIBC='$(abspath $(BUILD))'/glibc-$$version TESTENV_BUILT=1 \
			$(GO) test -count=1 -tags conda -run '$(GLIBC_TESTS)' -skip '$(GLIBC_SKIPS)' ./interop || exit; \
	done

test-glibc-arm64: arm64 $(BUILD)/arm64/glibc/conda-meta ## run the arm64 build's C tests under glibc 2.28 and qemu-user (needs micromamba)
	@scripts/install-packages test test-arm64
	scripts/test-arm64 $(BUILD)/arm64 $(BUILD)/arm64/glibc

$(BUILD)/arm64/glibc/conda-meta:
	micromamba create -qy -p '$(abspath $(@D))' --override-channels -c conda-forge --platform linux-aarch64 sysroot_linux-aarch64=2.28 libgcc

$(BUILD)/glibc-%/bin/rping:
	micromamba create -qy -p '$(abspath $(BUILD))/glibc-$*' --override-channels -c conda-forge \
		sysroot_linux-64=$* rdma-core=$(OLDEST_RDMA_CORE) libnl jemalloc gperftools

# One that is too old.
$(BUILD)/glibc-2.17/conda-meta:
	micromamba create -qy -p '$(abspath $(@D))' --override-channels -c conda-forge --no-deps sysroot_linux-64=2.17
