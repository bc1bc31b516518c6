PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint format

demo: $(READY)
	$(BIN)/graphmill generate demo/store --like products --scale 0.02 --force
	$(BIN)/graphmill gnn train demo/store --out demo/run --epochs 20 --force
	$(BIN)/graphmill gnn predict demo/run --out demo/predictions.csv --force
	@head -n 4 demo/predictions.csv

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints-dev.txt --editable '.[dev]'
	@touch $@
