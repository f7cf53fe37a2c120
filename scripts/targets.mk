# Targets for contributors. They build under build/ and run on throwaway clusters.
STANDALONE_TARGETS = bench
.PHONY: $(STANDALONE_TARGETS)
export PG_CONFIG

bench:
	@$(ROOT)/scripts/bench $(BENCH)
