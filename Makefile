# Builds the commands and the libraries under build/. The other targets are in
# mk/, and "make help" lists those that have a "## description".

GO ?= go
BUILD := build
BIN := $(BUILD)/bin
LIB := $(BUILD)/lib/tcpverbs
# Guides the compiler's inlining. "make profile" renews it.
PROFILE := bench/profile/engine.pgo
COMMANDS := $(addprefix $(BIN)/,$(notdir $(wildcard cmd/tcpverbs*)))

MAKEFLAGS += --no-print-directory
.DELETE_ON_ERROR:
.PHONY: all commands libs clean help FORCE

all: commands libs $(LIB)/libtcpverbs.so ## build the commands and the libraries

commands: $(COMMANDS)

# Go knows best what is out of date. Static commands run on any distribution,
# and LD_PRELOAD leaves them alone.
$(COMMANDS): $(BIN)/%: FORCE
	CGO_ENABLED=0 $(GO) build -trimpath -pgo=$(PROFILE) -o $@ ./cmd/$*

# The name that "tcpverbs run" preloads when the folder has a space in it.
$(LIB)/libtcpverbs.so: | libs
	@mkdir -p $(@D)
	ln -sf libibverbs.so.1 $@

clean: ## remove build/
	rm -rf $(BUILD)

help: ## list these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 16

include $(sort $(wildcard mk/*.mk))
