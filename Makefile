PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: run test test-quick lint soak

run: .venv/run.installed
	$(BIN)/wsmial up $(if $(PHOTOS),"$(patsubst ~/%,$(HOME)/%,$(PHOTOS))")

# The third worker keeps two cores busy while a test waits for another process.
test: .venv/dev.installed
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder --durations 10

# The unit tests, without those marked slow.
test-quick: .venv/dev.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" tests/core tests/backend

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The fault tests at full size: 50 kills, and 200 rounds with four annotators.
soak: .venv/dev.installed
	WSMIAL_TEST_KILLS=50 WSMIAL_TEST_SOAK=200 $(BIN)/python -m pytest -s tests/e2e/test_soak.py

.venv/run.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e .
	$(BIN)/wsmial install-studio
	touch $@

# One test runs label-studio-ml's own server, whose pinned Flask fails on this Python.
.venv/dev.installed: .venv/run.installed
	$(BIN)/python -m pip install --no-warn-conflicts -e ".[dev]"
	$(BIN)/python -m pip install --no-warn-conflicts --upgrade flask
	touch $@
