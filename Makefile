MODULE_big = prefixroute
OBJS = $(patsubst $(SOURCE_DIR)%.c,%.o,$(SOURCES))
PGFILEDESC = "prefixroute - hash partitioning by the prefix of a text key"

EXTENSION = prefixroute
SQL_INSTALL = prefixroute--1.1.sql
SQL_UPDATE = prefixroute--1.0--1.1.sql
DATA_built = $(SQL_INSTALL) $(SQL_UPDATE)
DATA = released/prefixroute--1.0.sql

SOURCE_DIR := $(dir $(firstword $(MAKEFILE_LIST)))
SOURCES = $(sort $(wildcard $(SOURCE_DIR)src/*.c $(SOURCE_DIR)src/*/*.c))
OWN_HEADERS = $(wildcard $(SOURCE_DIR)src/*.h $(SOURCE_DIR)src/*/*.h)

# From the bottom layer up: each part uses only those before it.
PARTS_COMMON = $(addprefix common/, errors catalog ddl obstacles)
PARTS_RULE = $(addprefix rule/, language catalog rules guard builtin)
PARTS_TABLE = $(addprefix table/, routed locate row_security partitions colocation each_partition \
	index_commands rows range)
PARTS_PLANNER = $(addprefix planner/, planner families)
PARTS_UNIQUE = $(addprefix unique/, catalog unique)
PARTS_MOVE = $(addprefix move/, step request leaf traits obstacles plan resize carry_unique convert unconvert \
	overrides rebalance isolate job concurrently)
PARTS_FEED = $(addprefix feed/, feed ddl read trim)
PARTS_REPORT = report/balance
PARTS_ADVICE = $(addprefix advice/, offer simulate rules family moves definition foreign_keys \
	convert spread pins advise)
PARTS_SHARD = $(addprefix shard/, protocol remote shard check schema reference map) \
	$(addprefix shard/, shape definitions part obstacles access stage rows switch settle) \
	$(addprefix shard/, transfer ending placement)
FEATURES = $(PARTS_COMMON) $(PARTS_RULE) $(PARTS_TABLE) $(PARTS_UNIQUE) $(PARTS_PLANNER) $(PARTS_MOVE) \
	$(PARTS_FEED) $(PARTS_REPORT) $(PARTS_ADVICE) $(PARTS_SHARD) prefixroute

# What an older version already has, and CREATE OR REPLACE cannot make again.
PARTS_ONCE = rule/builtin planner/families move/step
PARTS_INSTALL = extension/header $(FEATURES) extension/grants extension/footer
PARTS_UPDATE = extension/before_update $(filter-out $(PARTS_ONCE),$(FEATURES)) \
	extension/after_update extension/footer

PG_CPPFLAGS = -I$(SOURCE_DIR)src

# "setup" runs first.  Nondeterministic collations need a server built with ICU.
ALL_TESTS = $(sort $(basename $(notdir $(wildcard $(SOURCE_DIR)sql/*.sql))))
REGRESS = setup $(filter-out setup $(if $(filter yes,$(with_icu)),,collation),$(ALL_TESTS))
REGRESS_OPTS = --encoding=UTF8 --no-locale
ISOLATION = $(sort $(basename $(notdir $(wildcard $(SOURCE_DIR)test/specs/*.spec))))
ISOLATION_OPTS = --inputdir=$(SOURCE_DIR)test --load-extension=prefixroute

PG_CONFIG ?= pg_config

# These install what is missing and build a private copy, so they need no PGXS here.
STANDALONE = demo test test-all test-assert test-orms bench dist deb
ifneq ($(filter-out $(STANDALONE),$(or $(MAKECMDGOALS),all)),)
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS) $(OBJS:.o=.bc): $(OWN_HEADERS)
endif

$(SQL_INSTALL): $(PARTS_INSTALL:%=$(SOURCE_DIR)src/%.sql)
	cat $^ > $@

$(SQL_UPDATE): $(PARTS_UPDATE:%=$(SOURCE_DIR)src/%.sql)
	sed -E 's/^CREATE (FUNCTION|PROCEDURE|VIEW) /CREATE OR REPLACE \1 /' $^ > $@

.PHONY: $(STANDALONE)
PYTHON ?= /usr/bin/python3
export PG_CONFIG PYTHON
SCRIPTS = $(SOURCE_DIR)test/scripts

# The user's text goes to the script as typed, with any "$" in it.
demo: export DEMO_KEYS = $(value KEYS)
demo: export DEMO_DELIMITER = $(value DELIMITER)
demo:
	@$(SOURCE_DIR)test/demo/run.sh

test:
	@$(SCRIPTS)/packages.sh build test
	@$(SCRIPTS)/sandbox.sh $(PYTHON) -B $(SCRIPTS)/run.py $(TESTS)

VERSIONS = 15 16 17 18
test-all:
	@$(SCRIPTS)/versions.sh $(VERSIONS)

test-assert:
	@bindir=$$($(SCRIPTS)/assert_server.sh) && \
		PATH=$$bindir:$$PATH MAKEFLAGS= $(MAKE) -s test TESTS="$(TESTS)" PG_CONFIG=$$bindir/pg_config

test-orms:
	@$(SOURCE_DIR)test/orms/run.sh $(TESTS)

bench:
	@$(SCRIPTS)/packages.sh build test bench
	@$(SCRIPTS)/sandbox.sh $(PYTHON) -B $(SOURCE_DIR)test/bench/run.py $(PARTS)

RELEASE = prefixroute-$(shell sed -n 's/^    "version": "\(.*\)",$$/\1/p' $(SOURCE_DIR)META.json)

dist:
	git -C $(SOURCE_DIR) archive --prefix=$(RELEASE)/ --output="$(CURDIR)/$(RELEASE).zip" HEAD

deb:
	@$(SCRIPTS)/packages.sh build
	@$(SOURCE_DIR)packaging/deb.sh $(RELEASE:prefixroute-%=%)
