PYTHON ?= python3
PREFIX ?= /usr/local
BINARY ?= dist/poold
BIN := .venv/bin
export PYTHON

.PHONY: help run demo binary install test test-fast test-hosts try-vllm bench soak lint clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile
	@echo "VLLM_PYTHON=PATH takes an existing vLLM, PYTHON=PATH another Python, PYTEST_ARGS=... replaces pytest's options."

run: .venv/installed ## Serve a small chat model with real vLLM, installing that if needed
	@vllm="$${VLLM_PYTHON:-$$(scripts/install-vllm)}" && \
	POOLD_VLLM_PYTHON="$$vllm" exec $(BIN)/poold --role=all --config examples/run.toml

demo: .venv/installed ## Serve fake models on simulated GPUs
	@exec $(BIN)/poold --config examples/demo.toml

test: .venv/installed-dev $(if $(shell command -v npm),node_modules/installed) ## Run every test, also those on real vLLM
	vllm="$${VLLM_PYTHON:-$$(scripts/install-vllm --cpu)}" && official=$$(tests/official/install) && \
	VLLM_PYTHON="$$vllm" OFFICIAL_VLLM_PYTHON="$$official" $(BIN)/python -m pytest $(or $(PYTEST_ARGS),--numprocesses=4 --dist=loadgroup)

test-fast: .venv/installed-dev ## Run the quick tests
	TEST_FORKS=1 $(BIN)/python -m pytest -m "not vllm and not slow" $(or $(PYTEST_ARGS),--numprocesses=6 --dist=worksteal)

test-hosts: .venv/installed-dev ## Run one model over two daemons with the CPU build of vLLM
	TEST_SEVERAL_HOSTS=1 $(MAKE) test PYTEST_ARGS="tests/real/test_fleet.py -k two_hosts"

try-vllm: .venv/installed-dev ## Say how the newest official vLLM, or VERSION=..., differs from what poold relies on
	official=$$(tests/official/install $(or $(VERSION),newest)) && \
	OFFICIAL_VLLM_PYTHON="$$official" $(BIN)/python -m pytest -m vllm -k official \
		--tb=short --show-capture=no $(PYTEST_ARGS)

bench: .venv/installed-dev ## Run the benchmarks; AFFINITY_TRACE=PATH and SAVINGS_TRACE=PATH add those that need one
	scripts/install-peers
	vllm="$${VLLM_PYTHON:-$$(scripts/install-vllm --cpu)}" && \
	VLLM_PYTHON="$$vllm" $(BIN)/python -m benchmarks \
		$(if $(AFFINITY_TRACE),--affinity-trace "$(AFFINITY_TRACE)") $(if $(SAVINGS_TRACE),--savings-trace "$(SAVINGS_TRACE)")

soak: .venv/installed-dev ## Run 20 minutes of mixed load and disruptions; MINUTES=... for another length
	$(BIN)/python -m benchmarks.soak --minutes $(or $(MINUTES),20)

lint: .venv/installed-dev node_modules/installed ## Check style, types and imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/biome ci --error-on-warnings
	node_modules/.bin/tsc

binary: $(BINARY) ## Build dist/poold, one file for hosts that have only Python

install: $(BINARY) ## Install that file and the systemd units under PREFIX (/usr/local)
	DESTDIR="$(DESTDIR)" PREFIX="$(PREFIX)" scripts/install-service "$(BINARY)"

$(BINARY): setup.cfg pyproject.toml scripts/build-binary $(shell find poold -type f -not -name '*.pyc')
	scripts/build-binary "$@"

clean: ## Remove .venv, builds and caches; vLLM and models stay
	rm -rf .venv node_modules build dist *.egg-info .*_cache .hypothesis
	find . -name __pycache__ -prune -exec rm -rf {} +

$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "poold needs Python 3.11 or newer. Name one: make PYTHON=python3.11 ..." >&2; exit 1; }
	"$(PYTHON)" -m venv .venv

node_modules/installed: package-lock.json
	@command -v npm >/dev/null || { echo "Checking the dashboard's scripts needs npm. Install it." >&2; exit 1; }
	npm ci --silent --no-audit --no-fund
	@touch $@

.venv/installed: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	@touch $@

.venv/installed-dev: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	@touch $@ .venv/installed
