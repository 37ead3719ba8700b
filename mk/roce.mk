# RoCE v2 against Linux's Soft-RoCE, in a QEMU guest.

.PHONY: test-roce test-roce-short guest

test-roce: guest ## run stock programs and the kernel's iSER initiator against Linux's rxe, in a QEMU guest
	@scripts/install-packages test-roce
	@$(MAKE) $(BUILD)/tools/tgt $(BUILD)/tools/open-iscsi
	TESTENV_BUILT=1 $(GO) test -count=1 -timeout 60m -tags kernel -run All $(TESTFLAGS) ./interop/rxe

test-roce-short: guest ## a few of those programs
	TESTENV_BUILT=1 $(GO) test -count=1 -tags kernel -run Few $(TESTFLAGS) ./interop/rxe

guest:
	@scripts/install-packages build demo test test-kernel
	@$(MAKE) all
	scripts/in-guest --prepare

# Unpacked, because installing it would add services.
$(BUILD)/tools/open-iscsi:
	mkdir -p $@.tmp && cd $@.tmp && apt-get -qq download open-iscsi && dpkg -x open-iscsi_*.deb . && mv ../open-iscsi.tmp ../open-iscsi
