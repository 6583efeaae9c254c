# Needs only Python 3.14 and make. ARGS passes flags: make run ARGS='--config jobs/small.toml'
PYTHON ?= python$(shell cat .python-version)
RANKS ?= 3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup run test test-slow check-gpu lint
setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[mpich,dev]'
	touch $@

run: setup
	$(BIN)/mpirun -n $(RANKS) $(BIN)/python -m specfed_mpi.run $(ARGS)

test: setup
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

# The GPU tests' essentials, then the benchmark's headline cases. Downloads nothing.
check-gpu: setup
	$(BIN)/python -m pytest -v -m 'gpu and not thorough' tests/test_gpu.py
	$(BIN)/python benchmarks/gpu.py --quick $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
