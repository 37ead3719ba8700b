# The record of the Go API. The rest of what a release promises is checked by the tests in api/.

APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
APIDIFF := $(BUILD)/tools/apidiff-$(APIDIFF_VERSION)/apidiff
PUBLIC := provider verbs framing

.PHONY: check-api record-api

# apidiff exits 0 whatever it finds, so its output decides.
check-api: $(APIDIFF) ## fail if the Go API has lost or changed anything that is recorded
	@for package in $(PUBLIC); do \
		breaks=$$($(APIDIFF) -incompatible api/testdata/$$package.export ./$$package) || exit 1; \
		[ -z "$$breaks" ] || { echo "$$package breaks programs that use it:"; echo "$$breaks"; exit 1; }; \
	done

record-api: check-api all ## add what is new to the records in api/
	for package in $(PUBLIC); do GOFLAGS=-trimpath $(APIDIFF) -w api/testdata/$$package.export ./$$package || exit 1; done
	TESTENV_BUILT=1 $(GO) test -count=1 ./api -record

$(APIDIFF):
	GOBIN='$(abspath $(@D))' $(GO) install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
