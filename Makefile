PYTHON ?= python3
BIN := .venv/bin
# uv does not read pip's setting, which is how a machine offers a CPU build of torch.
ifneq ($(PIP_FIND_LINKS),)
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

.PHONY: setup demo test check lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable '.[dev,gym,mcp]'
	touch $@

# Only the tests need TextWorld, whose interpreter is compiled when it is installed.
.venv/.textworld: .venv/.installed
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable '.[textworld]'
	touch $@

# The pins of SGLang and of verifiers conflict with ours, so each has its own environment for the tests.
.cache/sglang/.installed: tests/sglang_cpu/requirements.txt
.cache/verifiers/.installed: tests/verifiers/requirements.txt
.cache/sglang/.installed .cache/verifiers/.installed: | setup
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D)/bin/python --no-deps --requirement $^
	touch $@

demo: setup
	$(BIN)/mcts-dpo run self-taught --out runs/self-taught

test: .venv/.textworld .cache/sglang/.installed .cache/verifiers/.installed
	tests/fetch-seaweedfs.sh .cache/seaweedfs
	$(PYTEST)

check: lint .venv/.textworld
	$(PYTEST) -m 'not slow'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.train
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.stages
	$(BIN)/python -m benchmarks.round
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.client
	$(BIN)/python -m benchmarks.agents
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.probe
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.adapter
