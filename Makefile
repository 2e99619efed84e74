PYTHON ?= python$(file <.python-version)
TORCH ?= torch==2.16.0
CONFIG ?= serve_config.yaml
METRICS_PORT ?= 0
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: serve test test-gpu lint bench

serve: .venv/.runtime
	$(BIN)/python -m deployments.launch $(CONFIG) --metrics-port $(METRICS_PORT)

# Two processes, because much of the time goes to waiting for Ray.
test: .venv/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

# PYTHON is the interpreter that has TensorRT. If it has TensorRT-LLM too, its pins are kept and it is tested.
test-gpu: LLM = $(shell $(PYTHON) -m pip show -qq tensorrt-llm && echo ,tensorrt-llm)
test-gpu:
	$(PYTHON) -m pip install --editable '.[bench,onnx,parallel$(LLM)]' hypothesis pytest
	$(PYTHON) -c 'from engines import backends, device; backends.tensorrt(); device.open_device("cuda")'
	$(PYTHON) -m pytest -rs tests/test_kernels.py tests/test_handoff.py tests/test_decoder.py tests/test_nvidia.py \
		tests/test_transducer.py tests/test_paraformer.py
	$(PYTHON) -m benchmarks --only transformers --only ctranslate2 --only served
	$(PYTHON) -m benchmarks --only served --setting encoder_backend=tensorrt
	$(if $(LLM),$(PYTHON) -m benchmarks --only served --setting decoder_backend=tensorrt_llm --setting decoder.batch_size=64)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --editable '.[dev]'
	touch $@
