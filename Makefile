MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
# Another torch requirement, such as TORCH=torch==2.13.0, is installed first.
TORCH ?=
# How many test files run at once. Each process starts its own servers.
JOBS ?= 2
VENV ?= .venv
BIN := $(VENV)/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -I protos protos/octavo_api/v1/*.proto \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
	--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc
generate = $(PROTOC) --python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

.PHONY: serve test test-quick redis clients helm lint protos check-protos check-install check-kernels
.PHONY: check-client-install gpu-check models-table models-survey

serve: $(VENV)/.installed
	$(BIN)/octavo serve '$(MODEL)' $(ARGS)

test: $(VENV)/.installed-dev redis clients helm
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# These start few servers or none.
QUICK_TESTS := tests/docs tests/kernels tests/octavo_api tests/scheduler_service \
	$(addprefix tests/octavo/,audio cli client gateway/test_parsers.py gateway/test_refusals.py) \
	$(addprefix tests/gpu_worker/,batch kv lora runner sampling) \
	tests/integration/api/test_api.py

test-quick: $(VENV)/.installed-dev redis
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile $(QUICK_TESTS) \
		--ignore tests/kernels/aot $(ARGS)

# The tests find a redis-server in the venv or on the PATH. Only root gets the system's package.
redis: | $(BIN)/python
	@found() { test -x $(BIN)/redis-server || command -v redis-server >/dev/null; }; \
	if ! found && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		echo "Installing the system's redis-server."; \
		apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server; \
	fi; \
	for conda in micromamba mamba conda; do \
		if ! found && command -v $$conda >/dev/null; then \
			echo "Installing conda-forge's redis-server in $(VENV)/redis."; \
			$$conda create -y -q -p '$(abspath $(VENV))/redis' --override-channels -c conda-forge \
				redis-server && ln -sf ../redis/bin/redis-server $(BIN)/redis-server; \
		fi; \
	done; \
	found || echo "No redis-server: install your system's package, or the Redis tests need Docker."

# The tests of the Node and C++ clients are skipped where these cannot be built.
clients:
	@if command -v npm >/dev/null; then \
		test -d clients/node/node_modules || (cd clients/node && npm install --no-audit --no-fund); \
	else echo "No npm, so no Node client."; fi
	@if command -v grpc_cpp_plugin >/dev/null; then $(MAKE) -s -C clients/cpp; \
	else echo "No C++ client: clients/cpp/Makefile names the packages that it needs."; fi

# The chart's tests are skipped without it.
helm:
	@test -x .tools/bin/helm || command -v helm >/dev/null || \
		micromamba create -y -q -p '$(abspath .tools)' --override-channels -c conda-forge \
			kubernetes-helm || echo "No helm, and no micromamba to install it."

lint: $(VENV)/.installed-dev check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

protos: $(VENV)/.installed-dev
	$(call generate,protos)

check-protos: $(VENV)/.installed-dev
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call generate,$$fresh) && \
	diff -r -x '*.proto' -x '__*' $$fresh/octavo_api/v1 protos/octavo_api/v1 || \
	{ echo "The stubs are out of date: run 'make protos'."; exit 1; }

# Rewrites the table of architectures in docs/models.md.
models-table: $(VENV)/.installed-dev
	$(BIN)/python -m tests.docs.models_table

# Serves a tiny model of every type in transformers, and lists the result in docs/models.md.
models-survey: $(VENV)/.installed-dev
	$(BIN)/python -m tests.docs.fallback_survey

# Compiles every kernel for each kind of card. It needs no GPU.
check-kernels: $(VENV)/.installed
	$(BIN)/python -m octavo_kernels.aot --jobs $(JOBS) $(ARGS)

# Checks one model of each kind against transformers, and then times the 8B shape on the idle card.
# It downloads nothing. GPU_PYTHON names a Python that has the dependencies, in place of the venv.
GPU_JOBS ?= 16
GPU_TESTS ?= tests/gpu -m gpu_check
GPU_BENCH ?= single prefill chat256 --runs 1
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/protos:$(CURDIR)/kernels:$(CURDIR)/clients/python$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: $(if $(GPU_PYTHON),,$(VENV)/.installed-dev)
	@python='$(or $(GPU_PYTHON),$(BIN)/python)'; status=0; \
	OMP_NUM_THREADS=2 "$$python" -m pytest -v -n $(GPU_JOBS) --timeout 280 --tb=short -rfEsP \
		--durations $(GPU_JOBS) $(GPU_TESTS) || status=1; \
	"$$python" -m octavo bench $(GPU_BENCH) || status=1; \
	exit $$status

check-client-install: $(VENV)/.installed-dev
	tests/check_client_install.sh $(BIN)/python

check-install: check-client-install
	TORCH='$(TORCH)' tests/check_install.sh $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install '$(TORCH)')

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
