PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
NODE_BIN := $(CURDIR)/hosts/js/node_modules/.bin
PAGE := core/src/modelbay/server/page
PROJECTS := core $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

# Many images set it. The tests start hundreds of processes, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint native lint-hosts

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

# libmodelbay and its example, in build/native. docs/shipping.md says what it needs.
native: .venv/installed hosts/js/node_modules
	npm run -s --prefix hosts/js build
	cmake -S hosts/native -B build/cmake -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DTVM_PACKAGES="$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
	cmake --build build/cmake
	cmake --install build/cmake --prefix build/native

# All that is not Python: the hosts, and the chat page.
lint-hosts: .venv/installed-for-tests native
	npm run -s --prefix hosts/js lint
	cd $(PAGE) && $(NODE_BIN)/biome check --error-on-warnings && $(NODE_BIN)/tsc
	$(BIN)/clang-format --dry-run --Werror hosts/native/*/*.[ch] hosts/js/wasm/*.h
	$(BIN)/clang-tidy --quiet -p build/cmake hosts/native/*/*.c
	cd hosts/rust && cargo fmt --check && cargo clippy -q --all-targets -- -D warnings

hosts/js/node_modules: hosts/js/package-lock.json
	npm ci --prefix hosts/js --ignore-scripts --no-audit
	touch $@

.venv/installed: $(PROJECTS:%=%/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q hatchling editables
	$(BIN)/pip install -q --no-build-isolation $(PROJECTS:%=-e %)
	touch $@

.venv/installed-for-tests: .venv/installed requirements-test.txt
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -r requirements-test.txt
	touch $@
