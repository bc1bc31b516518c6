PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo docs test test-gpu test-installed lint style format pin benchmarks

demo: $(READY)
	$(BIN)/graphmill generate demo/shop --like shop --force
	$(BIN)/graphmill import demo/db --from demo/shop --force
	$(BIN)/graphmill train demo/db --out demo/run --force --budget 2m \
		--for customers --target "count(*) = 0" --over orders --window 30d --active 90d
	$(BIN)/graphmill predict demo/run --out demo/churn.csv --force
	@head -n 4 demo/churn.csv
	$(BIN)/graphmill explain demo/run
	$(BIN)/graphmill explain demo/run --id 8

# mypy takes one core, so it runs beside the tests, and reports after them.
# The tests' processes share two cores, so a thread that spins while it waits only takes time from another.
test: style
	@report=$$(mktemp); $(BIN)/mypy > $$report 2>&1 & \
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal; status=$$?; \
	wait $$! || status=1; echo mypy:; cat $$report; rm $$report; exit $$status

docs: $(READY)
	$(BIN)/mkdocs build

test-gpu: $(READY)
	GRAPHMILL_TEST_GPU=1 $(BIN)/pytest tests/gpu

# With OLDEST=1, on the lowest version of each library that pyproject.toml admits.
test-installed:
	$(PYTHON) tests/installed/install.py $(if $(OLDEST),--oldest)

lint: style
	$(BIN)/mypy

style: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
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
