PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow lint bench gpu-check

demo: .venv/installed iris.csv
	@PATH="$(CURDIR)/$(BIN):$$PATH" batchproof demo
	@echo "First run: source $(BIN)/activate"

# Tests run side by side, and a thread that spins while it waits takes a core from another test.
test test-slow: export OPENBLAS_THREAD_TIMEOUT := 4
test test-slow: export OMP_WAIT_POLICY := passive

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 2 --dist worksteal -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.engine

gpu-check: .venv/installed-dev .venv/installed-cuda
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/pytest -q -m cuda

iris.csv: | .venv/installed
	@$(BIN)/python -c 'from batchproof_training.demo import write_iris; write_iris("$@")'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
