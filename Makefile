PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard cc_ops/*/*)

.PHONY: demo test lint install

demo: install
	$(BIN)/labelguard evaluate --max-leak 0.75

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror cc_ops/*/*

protocol: install
	$(BIN)/python -m grpc_tools.protoc -I tf_labelguard/parties -o tf_labelguard/parties/party.binpb party.proto

install: .venv/installed

.venv/installed: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
