PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-gpu test-installed lint format pin benchmarks

demo: $(READY)
	$(BIN)/graphmill generate demo/store --like products --scale 0.02 --force
	$(BIN)/graphmill gnn train demo/store --out demo/run --epochs 20 --force
	$(BIN)/graphmill gnn predict demo/run --out demo/predictions.csv --force
	@head -n 4 demo/predictions.csv

# The tests' processes share two cores, so a thread that spins while it waits only takes time from another.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: $(READY)
	GRAPHMILL_TEST_GPU=1 $(BIN)/pytest tests/gpu

# With OLDEST=1, on the lowest version of each library that pyproject.toml admits.
test-installed:
	$(PYTHON) tests/installed/install.py $(if $(OLDEST),--oldest)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

pin: $(READY)
	$(BIN)/python -m tests.released.surface
	$(BIN)/python -m tests.kernels.jobs

benchmarks: $(READY)
	$(BIN)/python benchmarks/run.py $(ONLY)

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints-dev.txt --editable '.[dev]'
	@touch $@
