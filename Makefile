PYTHON ?= python3
TORCH ?= torch==2.13.0
CONFIG ?= serve_config.yaml
BIN := .venv/bin

.PHONY: serve test lint bench

serve: .venv/.runtime
	$(BIN)/python -m deployments.launch $(CONFIG)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --editable '.[dev]'
	touch $@
