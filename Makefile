PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# The system's own server is often older than the docs recommend.
NATS_SERVER_BIN ?= $(CURDIR)/.tools/nats-newest/nats-server
export NATS_SERVER_BIN

.PHONY: demo test lint test-model screenshots reference

demo: .venv/.runtime $(NATS_SERVER_BIN)
	$(BIN)/protolink-bus demo

test: .venv/.dev $(NATS_SERVER_BIN) .tools/redis/redis-server .tools/postgres/postgres .tools/pgbouncer/pgbouncer \
      .tools/chromium/chromium
	$(BIN)/pytest $(ARGS)

test-model: .venv/.dev $(NATS_SERVER_BIN)
	$(BIN)/pytest -m real_model $(ARGS)

screenshots: .venv/.dev $(NATS_SERVER_BIN) .tools/chromium/chromium
	$(BIN)/python -m scripts.screenshots

reference: .venv/.dev
	$(BIN)/python -m scripts.reference

lint: .venv/.dev studio/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	npm --prefix studio run --silent lint

# The Node.js example's tests are skipped on a machine that has no npm.
test: $(if $(shell command -v npm),examples/node/node_modules)

examples/node/node_modules: examples/node/package-lock.json
	npm --prefix examples/node ci --no-audit --no-fund --loglevel=error
	touch $@

.PHONY: chaos
PROGRAMS ?= 20000
chaos: .venv/.dev $(NATS_SERVER_BIN)
	$(BIN)/python -m tests.replay.oracle --programs $(PROGRAMS)
	$(BIN)/python -m tests.replay.oracle --programs $(PROGRAMS) --first $(PROGRAMS) --uvloop
	$(BIN)/python -m tests.chaos.run $(ARGS)

.PHONY: contract saved-store saved-waits
saved-store: .venv/.dev
	scripts/nats-server .tools/nats-oldest bookworm
	NATS_SERVER_BIN=.tools/nats-oldest/nats-server $(BIN)/python -m tests.operations.saved_store

# The released commit writes these, and not the working tree.
saved-waits: .venv/.dev
	scripts/nats-server .tools/nats-oldest bookworm
	mkdir -p .tools/0.1.0 && git archive 5c1be60 protolink_bus | tar -x -C .tools/0.1.0
	NATS_SERVER_BIN=.tools/nats-oldest/nats-server PYTHONPATH=.tools/0.1.0:. $(BIN)/python -P -m tests.operations.saved_waits

contract: .venv/.dev $(NATS_SERVER_BIN)
	$(BIN)/python -m subjects.generate
	$(BIN)/python -m tests.contract.mixed

# We and the peers run on one Python, in an environment of their own.
.PHONY: bench
BENCH_PYTHON ?= python3.12
BENCH ?= core
bench: .tools/bench/.ready $(NATS_SERVER_BIN)
	.tools/bench/bin/python -m benchmarks.$(BENCH) $(ARGS)

.tools/bench/.ready: pyproject.toml benchmarks/requirements.txt
	$(BENCH_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[dev]' --requirement benchmarks/requirements.txt
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime

$(CURDIR)/.tools/nats-newest/nats-server:
	scripts/nats-server $(@D) $(if $(shell command -v apt-get),sid)

.tools/redis/redis-server .tools/postgres/postgres .tools/pgbouncer/pgbouncer:
	scripts/$(@F) $(@D)

.tools/chromium/chromium: | .venv/.dev
	scripts/chromium $(@D)

studio/node_modules: studio/package-lock.json
	npm --prefix studio ci --no-audit --no-fund
	touch $@
