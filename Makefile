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
UPDATE = 0.1.0--$(EXTVERSION)
DATA_built = $(foreach name,$(EXTENSION) $(PROXY),$(name)--$(EXTVERSION).sql $(name)--$(UPDATE).sql) \
	$(PROXY).control

REGRESS = $(basename $(notdir $(call in_tree,sql/*.sql)))
REGRESS_OPTS = --load-extension=$(EXTENSION) --encoding=UTF8
ISOLATION = $(basename $(notdir $(call in_tree,test/isolation/specs/*.spec)))
ISOLATION_OPTS = --load-extension=$(EXTENSION) --inputdir=$(ROOT)/test/isolation

PG_CPPFLAGS = -I$(ROOT)/src -isystem $(includedir_server) -idirafter $(ROOT)/scripts/include \
	-DEXTENSION_VERSION='"$(EXTVERSION)"'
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

src/server/version.o: $(ROOT)/$(EXTENSION).control
$(OBJS): $(ROOT)/Makefile | object-directories
.PHONY: object-directories
object-directories:
	@mkdir -p $(sort $(dir $(OBJS)))

$(EXTENSION)--$(EXTVERSION).sql: $(sort $(wildcard $(ROOT)/sql/install/*.sql))
	cat $^ > $@

$(PROXY)--$(EXTVERSION).sql: $(ROOT)/proxy/$(PROXY).sql
	cp $< $@

REPLACE_OBJECTS = $(ROOT)/scripts/replace-objects.awk
update_steps = $(sort $(wildcard $(ROOT)/sql/update/$(1)*.sql))

$(EXTENSION)--$(UPDATE).sql: $(EXTENSION)--$(EXTVERSION).sql $(REPLACE_OBJECTS) $(call update_steps,)
	awk -f $(REPLACE_OBJECTS) $< | \
		cat $(call update_steps,start) $(call update_steps,before) - $(call update_steps,after) > $@

$(PROXY)--$(UPDATE).sql: $(PROXY)--$(EXTVERSION).sql $(REPLACE_OBJECTS) $(call update_steps,)
	awk -f $(REPLACE_OBJECTS) $< | \
		cat $(call update_steps,start) $(call update_steps,before_30_arguments) - > $@

$(PROXY).control: $(ROOT)/proxy/$(PROXY).control.in $(ROOT)/$(EXTENSION).control
	sed 's/@VERSION@/$(EXTVERSION)/' $< > $@
