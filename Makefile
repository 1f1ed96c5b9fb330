PYTHON ?= python3
VENV ?= .venv
# The release of torch that the tests run on. For ROCm or XPU, add the maker's --index-url here.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
LLAMA_CPP := $(VENV)/llama.cpp
MINIO := $(VENV)/minio
PLATFORMS ?= $(VENV)/platforms
export PATH := $(abspath $(BIN)):$(PATH):$(abspath $(LLAMA_CPP))/bin:$(abspath $(MINIO))/bin

.PHONY: demo test test-all quick test-gpu test-platforms test-lowest docs benchmark gpu-model plan-trace census kills

demo: $(VENV)/installed
	examples/demo.sh

# Where Python may not write bytecode, each process that a test starts would compile the package anew.
test: $(VENV)/installed-for-tests $(LLAMA_CPP) $(MINIO)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m compileall -q qlora_dist benchmarks
	$(BIN)/pytest -n 2 --dist loadfile -m "not exhaustive"

test-all: test
	$(BIN)/pytest -n 2 --dist loadfile -m exhaustive

quick: $(VENV)/installed-for-tests
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not exhaustive"

test-gpu: $(VENV)/installed-for-tests
	$(BIN)/pytest -m gpu --real-gpu

# With TRAINER=a clone of kubeflow/trainer, the API server checks the TrainJob too.
test-platforms: $(VENV)/installed-for-tests $(PLATFORMS)/installed
	PATH="$(abspath $(PLATFORMS))/kubernetes/bin:$$PATH" SKYPILOT_PYTHON=$(abspath $(PLATFORMS))/skypilot/bin/python \
		$(BIN)/pytest $(addprefix tests/launch/test_,platforms.py kubernetes.py colab.py)

# Only the dependencies are held down, and not the tools that test them.
test-lowest: $(VENV)/installed $(LLAMA_CPP) $(MINIO)
	$(PYTHON) -m venv .venv-lowest
	$(BIN)/python .ci/lowest_versions.py >.venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt --editable ".[test]"
	PATH="$(abspath .venv-lowest/bin):$$PATH" pytest -n 2 --dist loadfile -m "not exhaustive"

docs: $(VENV)/installed
	$(BIN)/python docs/write_flag_reference.py
	$(BIN)/python docs/write_migration_tables.py

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks.speed

gpu-model: $(VENV)/installed-for-tests
	$(BIN)/python -m benchmarks.gpu_model --explain

plan-trace: $(VENV)/installed-for-tests
	$(BIN)/python -m benchmarks.plan_trace

census: $(VENV)/installed-for-tests
	$(BIN)/python -m benchmarks.census --write docs/families.md

kills: $(VENV)/installed-for-tests $(MINIO)
	$(BIN)/python -m benchmarks.random_kills --kills 1000

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check $(TORCH)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	touch $@

# For the tests of `export`, which are skipped without it. Later builds there lack the converter.
$(LLAMA_CPP): | $(VENV)/installed
	if command -v micromamba; then micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge 'llama.cpp=8646=cpu*'; fi

$(PLATFORMS)/installed:
	micromamba create --yes --quiet --prefix $(abspath $(PLATFORMS))/kubernetes --channel conda-forge \
		etcd 'kubernetes-server>=1.31' kubernetes-client
	$(PYTHON) -m venv $(PLATFORMS)/skypilot
	$(PLATFORMS)/skypilot/bin/pip install --quiet --disable-pip-version-check --no-compile 'skypilot>=0.14,<0.15'
	touch $@

# An S3 server for the tests of --remote_dir, which are skipped without it.
$(MINIO): | $(VENV)/installed
	if command -v micromamba; then micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server; fi
