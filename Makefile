VERSION := $(shell cat .python-version)
# The fallback, python3, is resolved from /, where pyenv does not read .python-version.
resolve = (cd $(1) && $(2) -c 'import sys; print(sys.executable)') 2>/dev/null
PYTHON ?= $(shell $(call resolve,.,python$(VERSION)) || $(call resolve,/,python3) || echo python3)
# TFDS can be installed only on the version in .python-version; elsewhere its test is skipped.
comma := ,
TFDS_EXTRA = $(if $(filter $(VERSION).%,$(shell $(BIN)/python -V)),$(comma)tfds)
BIN := .venv/bin
WORKDIR ?= runs/figure4

.PHONY: figure4 setup test lint bench

figure4: setup
	$(BIN)/prm run --config figure4 --workdir $(WORKDIR)

setup: .venv/installed

test: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

.venv/installed: requirements.txt pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install -q -e '.[test,gcs$(TFDS_EXTRA)]'
	touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/pip install -q -e '.[bench]'
	touch $@
