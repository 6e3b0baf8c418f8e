PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest

.PHONY: demo compile test test-slow test-oldest test-bounds wheels lint docs figures bench bench-joint paper

demo: .venv/installed
	$(BIN)/dcq demo

compile: .venv/developing
	$(BIN)/python -m compileall -q dcq_dask workflows
	$(BIN)/python -m tests.compile_kernels

test: compile
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow" $(OPTIONS)

# Real data sets, remote clusters, killed processes, notebooks and long property tests.
test-slow: compile
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow $(OPTIONS)

# Every dependency at its declared minimum. PYTHON must be 3.11 or 3.12, for which those have wheels.
# Once anndata is installed, that scikit-learn's checks cannot be imported without the variable.
test-oldest: $(OLDEST)/installed
	SCIPY_ARRAY_API=1 $(OLDEST)/bin/pytest -q -n 2 --dist loadgroup $(OPTIONS)

# The kernels again, with every index checked.
test-bounds: .venv/developing
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=build/checked-kernels $(BIN)/pytest -q \
		tests/solvers tests/problems tests/linalg tests/preprocessing/test_duplicates.py \
		-k "not cluster and not reference"

# make wheels OPTIONS='--python 3.12 linux-arm'
wheels: .venv/developing
	$(BIN)/python -m workflows.wheels $(OPTIONS)

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/documenting
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "The manual is at build/site/index.html."

# make figures DATA=directory
figures: .venv/developing
	$(BIN)/python -m workflows.manual $(DATA)

# make bench DATA=directory OPTIONS='--only wind'
bench: .venv/developing
	$(BIN)/python -m workflows.benchmark $(DATA) $(OPTIONS)

# make bench-joint DATA=directory OPTIONS='--only peers'
bench-joint: .venv/developing
	$(BIN)/python -m workflows.joint $(DATA) $(OPTIONS)

paper: .venv/developing
	$(BIN)/python -m workflows.paper $(DATA) $(OPTIONS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/developing: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv/documenting: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[docs]"
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	sed -n 's/^ *"\([A-Za-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > $(OLDEST)/minimums.txt
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/minimums.txt --editable ".[dev]"
	touch $@
