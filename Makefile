PYTHON ?= python3
BIN := .venv/bin
REFERENCE := build/reference
BUILD_INPUTS := pyproject.toml setup.py $(wildcard cc_ops/*/*)

.PHONY: demo test test-long test-install test-lowest test-guards test-versions lint bench protocol reference install

demo: .venv/runs
	$(BIN)/labelguard evaluate --max-leak 0.75

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not long"

test-long: install
	$(BIN)/pytest -n 2 --dist worksteal -m long

test-install test-lowest test-guards: install
	PYTHON=$(PYTHON) tests/ship.sh $(@:test-%=%)

test-versions: test-lowest test-guards

bench: install
	$(BIN)/python benchmarks/speed.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror cc_ops/*/* tests/*/*.cc

protocol: install
	$(BIN)/python -m grpc_tools.protoc -I tf_labelguard/parties/wire -o tf_labelguard/parties/wire/party.binpb party.proto

reference: install
	$(BIN)/python docs/build_reference.py $(REFERENCE)

install: .venv/installed

.venv/installed: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[test,dev]"
	touch $@ .venv/runs

.venv/runs: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@
