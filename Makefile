PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
CONSTRAINTS ?= $(if $(filter 0,$(GPUS)),constraints-cpu.txt)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile $(addprefix -c ,$(CONSTRAINTS))
SITE = $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
# pip would compile on one core, and the libraries' own tests too. Some libraries ship files that do not compile.
COMPILE = @$(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests?/' $(SITE) || true
WORKERS ?= 2
# The tests' models are tiny, so processes gain more than threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal

# For a machine with no network: what one that has torch is likely to lack, or to have in too old a version.
KIT := .offline-kit
KIT_PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target $(KIT)
KIT_PYTHON_VERSION ?= 3.12
OLDEST := VENV=.venv-oldest CONSTRAINTS=.venv-oldest/constraints.txt PYTHON=$(or $(OLDEST_PYTHON),python3.12)

QUICK := tests/indexed_data tests/matrix tests/released/test_released.py tests/grpo/test_prompts.py \
	$(patsubst %,tests/core/test_%.py,bad_input callbacks command_line own_tasks plugins resume) \
	$(patsubst %,tests/finetuning/test_%.py,chat_templates own_rows packing rows sources trl) \
	$(patsubst %,tests/tasks/test_%.py,pretrain_blends pretrain_documents)

.PHONY: demo test test-quick test-all test-gpu test-oldest gpu-report offline-kit bench lint install docs serve-docs

demo: $(VENV)/.core
	$(BIN)/trainer launch recipes/llama_pretrain.yaml --env bmtrain --nproc $(if $(filter 1,$(GPUS)),1,2) --fresh
	$(BIN)/python scripts/sample.py runs/llama_pretrain/model

# The tests start hundreds of processes, and where Python may not write bytecode each would compile our sources.
test: $(VENV)/.dev
	@$(BIN)/python -m compileall -q trainer_core indexed_data backends
	CUDA_VISIBLE_DEVICES= $(PYTEST) $(ARGS)

# For the inner loop: each task, feature and engine once, and the cheap tests of data and recipes.
test-quick:
	$(MAKE) test ARGS="$(QUICK) $(ARGS)"

test-all: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m 'not gpu' $(ARGS)

test-gpu: $(VENV)/.dev
	$(PYTEST) -m gpu tests/gpu tests/backends $(ARGS)
	$(MAKE) demo

test-oldest:
	mkdir -p .venv-oldest && $(PYTHON) scripts/lower_bounds.py > .venv-oldest/constraints.txt
	$(MAKE) test $(OLDEST)

ifeq ($(wildcard $(KIT)),)
gpu-report: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)
else
gpu-report:
	PYTHONPATH=$(CURDIR):$(CURDIR)/backends:$(CURDIR)/$(KIT) $(PYTHON) -m benchmarks.gpu_report $(ARGS)
endif

offline-kit: | $(BIN)/python
	$(KIT_PIP) --only-binary=:all: --python-version $(KIT_PYTHON_VERSION) \
		pydantic xopen charset-normalizer hjson pillow 'transformers<6'
	$(KIT_PIP) --no-deps --only-binary=:all: --python-version 3.11 bmtrain==1.0.1
	$(KIT_PIP) --no-deps --no-compile . 'deepspeed>=0.20.3,<0.21' peft accelerate bitsandbytes trl

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

install: $(VENV)/.dev
	$(PIP) -e '.[bench]'
	$(COMPILE)

docs: $(VENV)/.dev
	for page in recipe cli api; do $(BIN)/python scripts/$${page}_reference.py > docs/reference/$$page.md || exit; done
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --quiet

serve-docs: docs
	$(BIN)/mkdocs serve

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# BMTrain's own dependencies would replace torch's NCCL, and its wheels stop at Python 3.11; its Python code is portable.
$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	$(PIP) --no-deps --only-binary=:all: --python-version 3.11 --upgrade --target $(SITE) bmtrain==1.0.1
	$(COMPILE)
	@touch $@

# The tests read our datasets with megatron-core, which needs none of its dependencies for that.
$(VENV)/.dev: $(VENV)/.core
	$(PIP) -e '.[dev,deepspeed]'
	$(PIP) --no-deps megatron-core==0.16.1
	$(COMPILE)
	@touch $@
