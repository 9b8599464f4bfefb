PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test lint bench screenshots

run: $(READY)
	@$(BIN)/python examples/watch_training.py

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install -q -e '.[bench]'
	PYTHONPATH=tests $(BIN)/python benchmarks/peers.py
	PYTHONPATH=tests $(BIN)/python benchmarks/monitor_limits.py

screenshots: $(READY)
	PYTHONPATH=tests $(BIN)/python screenshots/make.py
	PYTHONPATH=tests $(BIN)/python screenshots/make_cluster.py

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@
