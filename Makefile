PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP ?= $(BIN)/python -m pip

# With this set, each of the hundreds of processes that the tests start would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

UV := $(BIN)/python -m uv
# The newest xgboost needs Python 3.12 or later. uv fetches one that is missing.
NEWEST_PYTHON ?= 3.13
# Not in the checkout, since Wine's folder has a link to the root of the file system.
export WINE_FOLDER ?= $(HOME)/.cache/throughput-wine
# Shared work and the saved files rest on details of xgboost and scikit-learn that may change.
VERSION_TESTS := $(addprefix tests/search/test_,$(addsuffix .py,strategies forest_sharing xgboost_sharing boosting_sharing distance_sharing step_sharing same_models classes drop_in table_sweeps predict early_stopping cache cache_keys group_methods cross_validation wrapper_sharing trial_race)) tests/test_private_names.py

.PHONY: grid test test-all test-manual test-versions test-windows test-slurm lint figures

grid: $(VENV)/installed
	@$(BIN)/python -m throughput grid experiments/xgb.toml

PYTEST_BY_FILE := $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

test: $(VENV)/installed-dev
	$(PYTEST_BY_FILE) --numprocesses 2 -m "not slow and not alone"

# Slow tests often wait for a process, so four at a time keep two cores busy.
test-all: test
	$(PYTEST_BY_FILE) --numprocesses 4 -m "slow and not alone"
	$(BIN)/python -m pytest -m alone $$(grep -rl --include='*.py' mark.alone tests)

test-manual: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 tests/manual

# A change in a library shows in the first few examples of a property test.
test-versions: export EXAMPLES = 12
test-versions: $(VENV)/installed-dev
	$(UV) venv --quiet --clear --python $(BIN)/python $(VENV)-lowest
	$(UV) pip install --quiet --python $(VENV)-lowest --resolution lowest-direct --editable ".[test]"
	$(VENV)-lowest/bin/python -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(VERSION_TESTS) tests/data
	$(UV) venv --quiet --clear --python $(NEWEST_PYTHON) $(VENV)-newest
	$(UV) pip install --quiet --python $(VENV)-newest --editable ".[test]"
	$(VENV)-newest/bin/python -m pytest --numprocesses 2 --dist loadfile $(VERSION_TESTS) tests/data

# These two need root on Debian 12. They install Wine and Slurm if those are missing.
test-windows: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" tests/testbeds/wine.sh $(WINE_FOLDER) setup --editable . pytest
	$(BIN)/python -m pytest tests/testbeds/test_wine.py

test-slurm: $(VENV)/installed-dev
	CPUS=8 tests/testbeds/slurm.sh "$$(mktemp -d)" $(BIN)/python -m pytest tests/testbeds/test_slurm.py

figures: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks manual

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux --exclude system/windows
	$(BIN)/mypy --platform win32 --exclude 'system/(linux|posix)' --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(PIP) install --quiet --editable .
	@touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) install --quiet --editable ".[dev]"
	@touch $@ $(VENV)/installed
