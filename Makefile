# A distribution's Python is built with profile-guided optimisation. pyenv's is not, and is much slower.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3.1[1-9]) python3)
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup

# Without bytecode, each of the many programs that the tests start would compile its sources first.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-kvm test-long test-chart test-kind check bench soak fuzz lint format generate lock

demo: $(INSTALLED)
	$(BIN)/emberbox demo

test: lint
	$(PYTEST)

# The tests that need no VM, as many as fit into three minutes.
check: lint
	$(PYTEST) --ignore=tests/vm --ignore=tests/chart -m 'not slow'

test-kvm: $(INSTALLED)
	$(BIN)/pytest tests/vm --require-kvm -m ''

test-long: $(INSTALLED)
	$(PYTEST) -m long

test-chart: $(INSTALLED)
	$(BIN)/pytest tests/chart -m chart --capture=no

test-kind: $(INSTALLED)
	$(BIN)/pytest tests/chart -m chart --capture=no --kind

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(PARTS)

soak: $(INSTALLED)
	$(PYTEST) tests/soak.py --timeout=0

fuzz: $(INSTALLED)
	$(BIN)/uv run --no-project --python $(BIN)/python --with atheris==3.0.0 \
		python tests/fuzz.py -max_total_time=$(or $(FUZZ_SECONDS),600)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generate: $(INSTALLED)
	$(BIN)/python -m emberbox_api.generate crds

lock: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --python-version 3.11 --generate-hashes \
		--custom-compile-command 'make lock' --quiet --output-file requirements.lock

# The lock is whole. Left to resolve, an old pip takes a package with an extra for one that is not in it.
.venv/locked: requirements.lock
	@scripts/install-build-tools $(PYTHON)
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --require-hashes --requirement requirements.lock
	@touch $@

$(INSTALLED): .venv/locked pyproject.toml $(wildcard node-agent/guest/*/*.[ch]) node-agent/guest/build_hook.py
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
