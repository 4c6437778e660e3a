PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test test-models test-service lint programs gpu

install: .venv/installed

demo: install
	$(BIN)/gyroscan demo

# The tests run in two groups, side by side on one thread each, which is faster than in turn.
# The first has every test that needs the default model, so that it is fitted only once.
# Tests start many processes, so Python must keep its bytecode. It compiles only what they import.
DEMO := tests/service/cli/test_demo.py
SLOW := $(addprefix tests/models/training/test_,screening.py fitting.py paper.py)
test:
	$(MAKE) --jobs 2 .venv/installed-dev programs
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 \
		$(MAKE) --jobs 2 --output-sync lint test-models test-service

test-models:
	$(BIN)/pytest tests/models $(DEMO) $(addprefix --ignore ,$(SLOW))

test-service:
	$(BIN)/pytest $(SLOW) tests/service tests/deploy $(wildcard tests/test_*.py) --ignore $(DEMO)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

programs:
	@sh tests/install-programs.sh

# The CUDA tests, then the benchmark beside the peers, on the first GPU.
gpu: .venv/installed-dev
	$(BIN)/pytest tests/models/runners
	$(BIN)/python -m loadtests.gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "gyroscan needs Python 3.15 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing gyroscan and PyTorch into .venv. The first time, this takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing gyroscan, PyTorch and the test tools into .venv."
	$(PIP) --no-compile --editable '.[dev]'
	@touch $@ .venv/installed
