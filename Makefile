PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
LOCK ?= tests/constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.installed
READY_TO_RUN := $(VENV)/.installed-to-run
# One more than the cores, since many tests wait for a job or a screen.
WORKERS ?= $(shell echo $$(($$(nproc) + 1)))
PYTEST := $(BIN)/pytest -n $(WORKERS) --maxprocesses 4 --dist worksteal

.PHONY: run test test-quick test-gpu test-old-torch test-torch-releases lint lock bench reference screenshots

run: $(READY_TO_RUN)
	@$(BIN)/python examples/watch_training.py

test: $(READY)
	tests/get-programs.sh $(VENV)/programs
	$(PYTEST) -rsfE $(TESTS)

test-quick: $(READY)
	$(PYTEST) --quick $(TESTS)

test-gpu: $(READY)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("test-gpu needs an NVIDIA GPU, with driver 580 or later for this PyTorch.")'
	$(BIN)/pytest --real-gpu -raP
	PYTHONPATH=tests $(BIN)/python benchmarks/hook_cost.py --real-gpu --only step accumulate pools timing import

test-old-torch:
	$(MAKE) test VENV=.venv-old-torch EXTRAS=test-old-torch LOCK= TESTS='tests/hook tests/hardware'

test-torch-releases: $(READY)
	tests/torch-releases.sh $(VENV) $(RELEASES)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch and the packages that it pins stay free, so that pip can take the newest release in its range.
lock: $(READY)
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.10 --no-annotate \
		--custom-compile-command 'make lock' | grep -vE '^(torch(vision)?==|triton==|cuda-|nvidia-[^m])' >$(LOCK).new
	mv $(LOCK).new $(LOCK)

bench: $(READY)
	$(BIN)/pip install -q -e '.[bench]'
	PYTHONPATH=tests $(BIN)/python benchmarks/peers.py
	PYTHONPATH=tests $(BIN)/python benchmarks/monitor_limits.py
	PYTHONPATH=tests $(BIN)/python benchmarks/unhooked_jobs.py

reference: $(READY)
	$(BIN)/python docs/reference/generate.py

screenshots: $(READY)
	PYTHONPATH=tests $(BIN)/python screenshots/make.py
	PYTHONPATH=tests $(BIN)/python screenshots/make_cluster.py

# The eager upgrade gives an older environment the PyTorch that a new one would get.
define install
	@test -e $(READY_TO_RUN) || test -e $(READY) || \
		echo 'The first time, this installs PyTorch with CUDA in $(VENV). That takes minutes, and about 6 GB of disk.'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --upgrade --upgrade-strategy eager $(addprefix -c ,$(LOCK)) -e '.[$(1)]'
	$(BIN)/python -m compileall -q tuiwatch
endef

$(READY_TO_RUN): pyproject.toml $(LOCK)
	$(call install,example)
	touch $@

# The tests' packages include the example's, so `make run` has nothing left to install.
$(READY): pyproject.toml $(LOCK)
	$(call install,$(EXTRAS))
	touch $@ $(READY_TO_RUN)
