PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PROJECTS := core $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

# Many images set it. The tests start hundreds of processes, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint

run: .venv/installed
	$(BIN)/modelbay chat $(MODEL)

# `modelbay plugin check --all` does what the tests of conformance do, and in more formats.
test: .venv/installed-for-tests
	$(BIN)/pytest -q -n auto --dist loadfile --ignore-glob='plugins/*/tests/test_conformance.py'

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(PROJECTS:%=%/src)
	$(BIN)/lint-imports

.venv/installed: $(PROJECTS:%=%/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q hatchling editables
	$(BIN)/pip install -q --no-build-isolation $(PROJECTS:%=-e %)
	touch $@

.venv/installed-for-tests: .venv/installed requirements-test.txt
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -r requirements-test.txt
	touch $@
