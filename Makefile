# Each target installs what it needs into .venv, which it creates with $(PYTHON) if there is none.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo serve docs test test-floors soak lint bench check-install test-gpu bench-gpu gpu-report
.NOTPARALLEL:

demo: .venv/.group-demo
	@$(BIN)/python examples/train_digits.py $${DATA:+"$$DATA"}

serve: .venv/.group-serve
	@exec $(BIN)/python examples/embedding_server.py $(ARGS)

# Any warning fails the build, such as a broken link or a page that the index lacks.
docs: .venv/.group-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@cp build/docs/README.html build/docs/index.html
	@echo "The manual is in build/docs/index.html"

# A file's tests stay in one process, where they share its worker pools and servers. Bytecode is
# always cached, because the tests start more than a hundred interpreters.
PARALLEL := --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test: .venv/.group-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest $(PARALLEL) $(ARGS)

# The tests on the lowest version of each dependency and extra. Not part of CI.
FLOORS ?= build/floors

test-floors: $(FLOORS)/.installed
	PYTHONDONTWRITEBYTECODE= $(FLOORS)/bin/python -m pytest $(PARALLEL) $(ARGS)

# Ten minutes of random abuse on every executor. Not part of CI.
soak: .venv/.group-test
	@$(BIN)/python -m tests.soak $(ARGS)

lint: .venv/.group-lint .venv/.group-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.group-bench
	@$(BIN)/python -m benchmarks $(ARGS)

# Installs the last commit from a wheel and from a git URL, and runs the README's example on each.
check-install: .venv/.group-test
	$(BIN)/python -m pytest -m install tests/packaging/test_packaging.py

test-gpu: .venv/.group-test
	$(BIN)/python -m pytest tests/gpu $(ARGS)

bench-gpu:
	@$(MAKE) --no-print-directory gpu-report ARGS="$(ARGS) --no-tests"

# GPU machines often have no network, so any Python that has the packages serves, and the C
# extension is then built in place. Only if none has them are they installed.
GPU_REPORT = -m benchmarks.gpu $(ARGS)

gpu-report:
	@if $(BIN)/python $(GPU_REPORT) --check 2>/dev/null; then python=$(BIN)/python; \
	elif $(PYTHON) $(GPU_REPORT) --check; then python=$(PYTHON); \
	elif [ $$? = 1 ]; then $(MAKE) .venv/.group-test || exit; python=$(BIN)/python; \
	else exit 2; fi; \
	$$python -c 'import setuptools; setuptools.setup()' --quiet build_ext --inplace 2>/dev/null; \
	$$python $(GPU_REPORT)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv

# Dependency groups need pip 25.1.
.venv/.package: pyproject.toml asyncloader/_kernels/_native.c | $(BIN)/python
	@echo "Installing asyncloader into .venv" >&2
	@$(INSTALL) "pip>=25.1" >&2
	@$(INSTALL) --editable . >&2
	@touch $@

$(FLOORS)/.installed: pyproject.toml asyncloader/_kernels/_native.c tools/floors.py
	@echo "Installing the lowest versions into $(FLOORS)" >&2
	@$(PYTHON) -m venv $(FLOORS)
	@$(FLOORS)/bin/python tools/floors.py > $(FLOORS)/constraints.txt
	@$(FLOORS)/bin/python -m pip install --quiet "pip>=25.1" >&2
	@$(FLOORS)/bin/python -m pip install --quiet --constraint $(FLOORS)/constraints.txt \
		--editable . --group test >&2
	@touch $@

.venv/.group-%: .venv/.package
	@echo "Installing the $* dependencies into .venv" >&2
	@$(INSTALL) --group $* >&2
	@touch $@
