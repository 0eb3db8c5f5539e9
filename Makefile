# Every target sets up $(VENV) first. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
OTHER_TORCH ?= $(shell sed -n 's/^torch==//p' requirements-newest-torch.txt)
LIBRARIES := vllm==0.35.0 compressed-tensors==0.21.0 xgrammar==0.2.9 sentence-transformers==6.3.0
LIBRARIES_NEED := aiohttp cachetools cbor2 einops llguidance loguru msgspec openai openai-harmony pillow prometheus-client \
	psutil py-cpuinfo pybase64 pydantic pyzmq requests scikit-learn uvloop
SEEDS ?= 200
BIN := $(VENV)/bin
# Under any other name, Hypothesis takes it for our own code and parses all of it for constants.
OTHER_PACKAGES := $(VENV)/torch-$(OTHER_TORCH)/site-packages
# The workers already fill the cores.
PYTEST := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8
PASS_TESTS := $(filter-out %regions.py %extending.py,$(wildcard tests/planning/test_*.py)) tests/patterns tests/test_report.py \
	$(patsubst %,tests/passes/test_%.py,boundaries bystanders missing_names random_graphs) \
	$(patsubst %,tests/eager/test_%.py,callable_ops vllm_provider)

.PHONY: environment other-environments demo test test-other-torch test-libraries fuzz lint sanitize bench

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(PYTEST)

test-other-torch: $(OTHER_PACKAGES)/installed $(VENV)/installed
	PYTHONPATH=$(abspath $(<D)) $(PYTEST) --expect-torch $(OTHER_TORCH) -m 'not slow' --sample-plans $(PASS_TESTS)

test-libraries: $(VENV)/libraries/installed $(VENV)/installed
	PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest -q tests/eager/test_vllm.py tests/test_libraries.py

fuzz: $(VENV)/installed
	FUSED_NORM_SEEDS=$(SEEDS) $(PYTEST) tests/passes/test_random_graphs.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a Hopper GPU and the CUDA toolkit.
sanitize: $(VENV)/installed
	PATH=$(BIN):$$PATH tests/gpu/sanitize

# Needs a Hopper GPU.
bench: $(VENV)/installed
	$(BIN)/pip install -q $(TORCH) -e '.[bench]'
	$(BIN)/python -m benchmarks

environment: $(VENV)/installed

other-environments: $(OTHER_PACKAGES)/installed $(VENV)/libraries/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	touch $@

# With its dependencies, since a CUDA build does not import without its libraries, even on a CPU.
$(OTHER_PACKAGES)/installed: | $(BIN)/pip
	$(BIN)/pip install -q --upgrade --no-compile --no-warn-conflicts --target $(@D) torch==$(OTHER_TORCH)
	touch $@

# Where no other test sees them or pays for their imports. vLLM gets what its compiler needs, but not its engine.
$(VENV)/libraries/installed: | $(BIN)/pip
	$(BIN)/pip install -q --upgrade --no-compile --no-deps --target $(@D) $(LIBRARIES)
	$(BIN)/pip install -q --upgrade --no-compile --no-warn-conflicts --target $(@D) $(LIBRARIES_NEED)
	touch $@
