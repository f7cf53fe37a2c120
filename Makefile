EXTENSION = advisory_ingest
MODULE_big = $(EXTENSION)
PG_CONFIG ?= pg_config

# The source tree, which is not the current directory in an out-of-tree build.
ROOT := $(patsubst %/,%,$(dir $(firstword $(MAKEFILE_LIST))))
VPATH := $(filter-out .,$(ROOT))
in_tree = $(sort $(patsubst $(ROOT)/%,%,$(wildcard $(ROOT)/$(1))))

EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(ROOT)/$(EXTENSION).control)

OBJS = $(patsubst %.cpp,%.o,$(call in_tree,src/*/*.cpp))
PROXY = $(EXTENSION)_proxy
DATA_built = $(EXTENSION)--$(EXTVERSION).sql $(PROXY)--$(EXTVERSION).sql $(PROXY).control

REGRESS = $(basename $(notdir $(call in_tree,sql/*.sql)))
REGRESS_OPTS = --load-extension=$(EXTENSION) --encoding=UTF8
ISOLATION = $(basename $(notdir $(call in_tree,test/isolation/specs/*.spec)))
ISOLATION_OPTS = --load-extension=$(EXTENSION) --inputdir=$(ROOT)/test/isolation

PG_CPPFLAGS = -I$(ROOT)/src -isystem $(includedir_server) -idirafter $(ROOT)/scripts/include
# Errors jump over C++ frames, and the library links no C++ runtime.
override PG_CXXFLAGS += -std=c++20 -fno-exceptions -fno-rtti -fno-threadsafe-statics \
	-fvisibility=hidden -Wextra

override with_llvm = no
override autodepend = yes

# These targets install a server where there is none, so they must work without PGXS.
-include $(ROOT)/scripts/targets.mk
ifneq ($(filter-out $(STANDALONE_TARGETS),$(or $(MAKECMDGOALS),all)),)
.DEFAULT_GOAL := all
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
# Only the link step sees CFLAGS, and a server built by a newer compiler brings warnings unknown to ours.
override CFLAGS := $(filter-out -W%,$(CFLAGS))
# GCC 12 implements this flag for C alone.
override CXXFLAGS := $(filter-out -fexcess-precision=standard,$(CXXFLAGS))
endif

$(OBJS): $(ROOT)/Makefile | object-directories
.PHONY: object-directories
object-directories:
	@mkdir -p $(sort $(dir $(OBJS)))

$(EXTENSION)--$(EXTVERSION).sql: $(sort $(wildcard $(ROOT)/sql/install/*.sql))
	cat $^ > $@

$(PROXY)--$(EXTVERSION).sql: $(ROOT)/proxy/$(PROXY).sql
	cp $< $@

$(PROXY).control: $(ROOT)/proxy/$(PROXY).control.in $(ROOT)/$(EXTENSION).control
	sed 's/@VERSION@/$(EXTVERSION)/' $< > $@
