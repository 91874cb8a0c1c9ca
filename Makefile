PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-peers test-all test-widths test-sweep test-floors test-windows test-arm lint benchmarks

demo: $(VENV)/.sklearn
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --ignore tests/peers

test-peers: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/pytest -q -n auto --maxprocesses 4 tests/peers

test-all: test test-peers

# Thousands of random networks against PyTorch, and every pair of batch size and thread count up to 128.
test-sweep: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/pytest -q -n auto --maxprocesses 4 --sweep 3000 tests/peers/test_sweep.py tests/test_thread_counts.py \
	    tests/peers/test_random_graphs.py tests/test_plan_check.py tests/peers/test_torch_programs.py \
	    tests/peers/test_torch_operators.py

# The kernels again, for each other vector width. Without AVX-512, turning it on and off again gives its tiles on AVX2.
KERNEL_TESTS := $(BIN)/pytest -q -n auto --maxprocesses 4 tests/kernels
test-widths: $(VENV)/.dev
	if grep -qs avx512f /proc/cpuinfo; then NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma $(KERNEL_TESTS); \
	elif grep -qs avx2 /proc/cpuinfo; then \
	    NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx512f,-avx512f,+avx2,+fma $(KERNEL_TESTS); fi
	NUMBA_CPU_NAME=generic $(KERNEL_TESTS)

# A quick set on the oldest release of each library that pyproject.toml allows.
FLOORS := $(VENV)/floors
test-floors: $(VENV)/.dev
	$(BIN)/python -m venv $(FLOORS)
	grep -oE '"[a-z-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' | sort -u >$(FLOORS)/oldest.txt
	$(FLOORS)/bin/pip install --quiet --constraint $(FLOORS)/oldest.txt --editable ".[test,sklearn,torch]"
	$(FLOORS)/bin/pytest -q -n auto --maxprocesses 4 tests/kernels/test_primitives.py tests/test_files.py \
	    tests/peers/test_torch_compile.py tests/peers/test_sklearn_habits.py

test-windows: $(VENV)/.dev
	.ci/windows -q -n auto --maxprocesses 4 --ignore tests/peers

# Emulation is so slow that this takes a sample: a training step, and the kernels that do not need many shapes.
# `.ci/arm` takes any tests.
test-arm: $(VENV)/.dev
	.ci/arm -q -n auto --maxprocesses 4 tests/test_four_kernels.py \
	    tests/kernels/test_primitives.py tests/kernels/test_regions.py tests/kernels/test_skipping.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.dev
	$(BIN)/asv machine --yes
	$(BIN)/asv run

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra of pyproject.toml that is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
