# The benchmark, which docs/performance.md describes.

ROWS ?=
ROUNDS ?= 9
BASE ?=
BENCHFLAGS ?=

BENCH := $(BUILD)/bench
BENCH_GO := $(addprefix $(BENCH)/,steps tlsstream blocking)
BENCH_VERBS := $(addprefix $(BENCH)/,scale first habits threads flows frames)
BENCH_COMMON := bench/programs/common.c bench/programs/common.h
BENCH_CFLAGS := -O2 -Wall -Wextra -Werror

.PHONY: bench bench-docs bench-instructions bench-programs profile

bench: ## set up, and measure against TCP, UCX and others (ROWS=REGEXP ROUNDS=9), or another build (BASE=DIR)
	@scripts/install-packages build bench
	@$(MAKE) all bench-programs
	$(BENCH)/bench -rows "$$BENCH_ROWS" -rounds $(ROUNDS) -base '$(BASE)' $(BENCHFLAGS)

# Through the environment, so that neither make nor the shell reads the regexp.
bench: export BENCH_ROWS := $(value ROWS)

bench-docs: BENCHFLAGS += -docs docs
bench-docs: bench ## the same, and rewrite the tables and plots of docs/performance.md

bench-instructions: BENCHFLAGS += -instructions
bench-instructions: bench ## count the instructions of a send and its receive, by function and line

profile: ## record a new profile for the compiler, after a change to the data path
	@mkdir -p $(BUILD)
	CGO_ENABLED=0 $(GO) test -trimpath -o $(BUILD)/profile.test -run '^$$' -bench Profile -benchtime 1x -cpuprofile $(BUILD)/engine.pgo ./cmd/tcpverbs-perf/internal/perf
	mv $(BUILD)/engine.pgo $(PROFILE)

bench-programs: $(BENCH)/bench $(BENCH_GO) $(BENCH)/tcp $(BENCH)/udp $(BENCH)/mpi $(BENCH_VERBS)

$(BENCH)/bench: FORCE
	CGO_ENABLED=0 $(GO) build -o $@ ./bench

$(BENCH_GO): $(BENCH)/%: FORCE
	CGO_ENABLED=0 $(GO) build -o $@ ./bench/$*

$(BENCH)/tcp $(BENCH)/udp: $(BENCH)/%: bench/programs/%.c $(BENCH_COMMON)
	@mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -pthread -o $@ $(filter %.c,$^)

$(BENCH)/mpi: bench/programs/mpi.c $(BENCH_COMMON)
	@mkdir -p $(@D)
	mpicc $(BENCH_CFLAGS) -o $@ $(filter %.c,$^)

$(BENCH_VERBS): $(BENCH)/%: bench/programs/%.c bench/programs/link.c bench/programs/link.h $(BENCH_COMMON)
	@mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -pthread -o $@ $(filter %.c,$^) -libverbs
