# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test test-slow chaos bench test-gpu test-peers lint format

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	test -f q/config.yaml || $(BIN)/rewardstream init q
	$(BIN)/rewardstream run q/config.yaml

test: $(READY)
	$(BIN)/pytest

test-slow: $(READY)
	$(BIN)/pytest -m slow

chaos: $(READY)
	$(BIN)/pytest -m chaos -s

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

test-peers: $(READY)
	$(BIN)/pytest -m 'vllm or verl or trl'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .
