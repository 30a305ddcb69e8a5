PYTHON ?= python3
BIN := .venv/bin
SOURCES := actors cli client cluster decoding models protos text
PROMPT ?= Write a Python function that checks whether a number is prime.

# Mapping this folder to foredraft/ gives the stubs their real import path.
protoc = $(BIN)/python -m grpc_tools.protoc -Iforedraft=. \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) foredraft/protos/decoder.proto
scratch = scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT

.PHONY: demo test lint stubs check-stubs check-types

demo: .venv/installed
	$(BIN)/foredraft generate --color --max-tokens 200 "$(PROMPT)"

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed check-stubs check-types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

stubs: .venv/installed
	$(scratch) && $(call protoc,"$$scratch") && cp "$$scratch"/foredraft/protos/* protos/

check-stubs: .venv/installed
	$(scratch) && $(call protoc,"$$scratch") && for stub in "$$scratch"/foredraft/protos/*; do \
		cmp -s "$$stub" "protos/$${stub##*/}" || { echo "protos/$${stub##*/} is stale: run make stubs"; exit 1; }; done

# mypy does not follow package-dir, so it sees the tree through a link named foredraft.
check-types: .venv/installed
	$(scratch) && ln -s "$(CURDIR)" "$$scratch/foredraft" && cd "$$scratch" && "$(CURDIR)/$(BIN)/mypy" \
		--config-file foredraft/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" $(SOURCES:%=-p foredraft.%)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
