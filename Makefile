PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
CLIENTS := .venv/clients
SOURCES := actors cli client cluster decoding models protos text tools
PROMPT ?= Write a Python function that checks whether a number is prime.

# Mapping this folder to foredraft/ gives the stubs their real import path.
protoc = $(BIN)/python -m grpc_tools.protoc -Iforedraft=. \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) foredraft/protos/decoder.proto
pip = $(BIN)/pip install --quiet --disable-pip-version-check
scratch = scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT

.PHONY: demo test test-emulated test-cluster test-hosts test-clients test-avx512 test-arm test-gpu test-image test-image-kernels lint stubs check-stubs check-types

demo: .venv/installed
	$(BIN)/foredraft generate --color --max-tokens 200 "$(PROMPT)"

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m "not cluster and not emulated"

# The kernels for GPUs and for other CPUs: interpreted, emulated or only compiled.
test-emulated: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m emulated

# Scaling, updates, lost nodes and placement, on a Ray cluster of several nodes on loopback.
test-cluster: .venv/installed
	$(BIN)/pytest -m cluster

# Slow links, partitions and a lost head, on hosts made of namespaces with no way out. It says what it lacks for that.
test-hosts: .venv/installed
	$(BIN)/python tests/support/network.py $(BIN)/pytest --capture=no $(or $(CHECKS),tests/hosts/check_*.py)

# Other people's clients against real models. Some call their makers, so all runs in a network namespace with no way out.
test-clients: .venv/installed $(CLIENTS)/installed
	$(BIN)/python -c 'from foredraft.text.hub import fetch; fetch("ibm-granite/granite-4.0-350m", weights=True)'
	$(BIN)/python -c 'from foredraft.text.hub import fetch; fetch("HuggingFaceTB/SmolLM3-3B", weights=True)'
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(CLIENTS)/bin/pytest -c tests/clients/checks.ini tests/clients --foredraft $(BIN)/foredraft $(CHECKS)

# Other CPUs in emulation, against the digests that `make test` holds this one to.
test-avx512: .venv/installed
	cd tests && ../$(BIN)/python -m support.wide_registers

test-arm: .venv/installed
	tests/support/under_qemu.sh $(BIN)/python .venv/arm

# Installs nothing: any Python with torch, Triton, transformers, Numba and pytest sees the tree through a link.
test-gpu:
	@$(scratch) && ln -s "$(CURDIR)" "$$scratch/foredraft" && unset TRITON_INTERPRET && \
		PYTHONPATH="$$scratch:$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) tests/gpu/run_on_card.py

# Builds the image, and runs the CPU overlay's pods from it. BUILD goes to `buildah build`.
test-image: .venv/installed
	$(BIN)/python deploy/check_image.py $(BUILD)

# Compiles what the GPU overlays would launch, with the image's Triton in place of the tests' own. It needs no card.
test-image-kernels: .venv/installed
	$(scratch) && $(pip) --no-deps --target "$$scratch" --constraint deploy/constraints.txt triton && \
		PYTHONPATH="$$scratch$${PYTHONPATH:+:$$PYTHONPATH}" TRITON_CACHE_DIR="$$scratch/cache" \
		$(BIN)/python tests/gpu/compile_ahead.py qwen3.8-27b qwen3.8-27b/2 --dflash2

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

# The installed metadata takes the version from __init__.py.
.venv/installed: pyproject.toml constraints.txt __init__.py
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv, which takes a few minutes the first time"
	@$(pip) --constraint constraints.txt --editable '.[dev]'
	@$(pip) --no-deps dflash==0.1.0  # The block drafters' reference, for the tests. It needs none of its pins.
	@touch $@

$(CLIENTS)/installed: tests/clients/requirements.txt constraints.txt
	@test -x $(CLIENTS)/bin/pip || $(PYTHON) -m venv $(CLIENTS)
	@echo "Installing the clients into $(CLIENTS), which takes a few minutes the first time"
	@$(CLIENTS)/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --requirement $<
	@touch $@
