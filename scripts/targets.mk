# Targets for contributors. They install what is missing, build under build/ and run on throwaway
# clusters.
STANDALONE_TARGETS = demo test test-versions test-assert test-ubsan test-asan soak bench lint dist deb test-packages
.PHONY: $(STANDALONE_TARGETS)
export PG_CONFIG

VERSIONS = 16 17 18
# Node.js from elsewhere brings its own npm, and conflicts with Debian's.
TEST_PACKAGES = test $(if $(shell command -v npm),,npm)
KILLS = 200
SEED = 1

demo:
	@$(ROOT)/scripts/install-packages
	@$(ROOT)/scripts/demo

test:
	@$(ROOT)/scripts/install-packages $(TEST_PACKAGES)
	@$(ROOT)/scripts/test

test-versions:
	@$(ROOT)/scripts/install-packages $(TEST_PACKAGES)
	@set -e; for major in $(VERSIONS); do \
		echo "Testing on PostgreSQL $$major"; \
		PG_CONFIG=$$($(ROOT)/scripts/install-server $$major); \
		$(ROOT)/scripts/test; \
	done

# ASSERT_MAJOR=18 SUITE=sid takes a version that this system's release lacks.
ASSERT_MAJOR = $(shell $(PG_CONFIG) --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/')
test-assert:
	@$(ROOT)/scripts/install-packages $(TEST_PACKAGES) assert
	@PG_CONFIG=$$($(ROOT)/scripts/build-assert-server $(ASSERT_MAJOR)) && $(ROOT)/scripts/test

test-ubsan:
	@$(ROOT)/scripts/install-packages $(TEST_PACKAGES)
	@$(ROOT)/scripts/sanitize ubsan $(ROOT)/scripts/test

# On conda-forge's server, because Debian 12's hangs as it starts with the sanitizer's runtime.
test-asan:
	@$(ROOT)/scripts/sanitize asan $(MAKE) --no-print-directory -C $(ROOT) test-versions VERSIONS=18

soak:
	@$(ROOT)/scripts/install-packages $(TEST_PACKAGES)
	@SOAK_KILLS=$(KILLS) SOAK_SEED=$(SEED) $(ROOT)/scripts/pytest --quiet --capture=no $(ROOT)/test/ledger/test_soak.py

bench:
	@$(ROOT)/scripts/install-packages bench
	@$(ROOT)/scripts/bench $(BENCH)

lint:
	@$(ROOT)/scripts/install-packages bench lint
	@$(ROOT)/scripts/lint

dist:
	@$(ROOT)/scripts/package dist $(EXTVERSION)

deb:
	@$(ROOT)/scripts/install-packages deb
	@$(ROOT)/scripts/package deb $(EXTVERSION)

test-packages:
	@$(ROOT)/scripts/install-packages test deb
	@$(ROOT)/scripts/pytest -m packaging $(ROOT)/test/release/test_packaging.py

# scripts/lint makes the rest in a build directory, where PGXS supplies the flags.
.PHONY: tidy no-cxx-runtime

tidy: $(OBJS:.o=.tidy)

# The object file stands for the headers that the source includes. Before version 16, clang cannot
# parse the ranges of libstdc++.
%.tidy: %.cpp %.o $(ROOT)/.clang-tidy
	clang-tidy-19 --quiet $< -- $(CPPFLAGS) $(PG_CXXFLAGS) -fno-caret-diagnostics -Wno-register
	touch $@

no-cxx-runtime: all
	! nm --dynamic --undefined-only $(shlib) | grep -v __cxa_finalize | grep -E ' (_Z|__cxa_|__gxx_|_Unwind_)'
