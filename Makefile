BIN := .venv/bin
INPUTS := pyproject.toml CMakeLists.txt scripts/setup.sh $(wildcard native/*/*.[ch] native/*/*/*.[ch])

# Packages are compiled as they are imported, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest test-cluster lint

demo: .venv/transformers.ready
	$(BIN)/overspill generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"In two sentences, what is virtual memory?" --budget 128MiB --max-new-tokens 80

# Many tests wait for other processes, so there is one worker more than there are cores. Waiting
# threads must not spin on the other workers' cores. Some GPU tests need the whole card.
WORKERS := -n $(shell expr $$(nproc) + 1) --maxprocesses 4
IN_PARALLEL = OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(WORKERS) --dist worksteal

test: .venv/dev.ready
ifeq ($(wildcard /dev/nvidiactl),)
	OMP_NUM_THREADS=1 $(IN_PARALLEL) -m "not slow"
else
	OMP_NUM_THREADS=1 $(IN_PARALLEL) -m "not gpu and not slow"
	$(BIN)/pytest -m gpu
endif

test-slow: .venv/dev.ready
	$(IN_PARALLEL) -m "slow and not gpu"

# CI takes the newest PyTorch and transformers. This takes the least that pyproject.toml allows.
OLDEST := $(shell sed -nE 's/.*"(torch|transformers)>=([0-9.]+)".*/"\1==\2.*"/p' pyproject.toml)

test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/ready
	$(IN_PARALLEL) -m "not gpu" tests/torch tests/state tests/generation tests/diagnostics/plan

.venv-oldest/ready: $(INPUTS)
	$(or $(PYTHON),python3) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --editable ".[dev]" $(OLDEST)
	@touch $@

test-cluster: .venv/dev.ready
	sh scripts/test-cluster.sh

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/%.ready: $(INPUTS)
	@sh scripts/setup.sh $*
	@touch $@
