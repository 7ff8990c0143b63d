PYTHON ?= python3
BIN := .venv/bin
LOCAL := $(BIN)/python tools/loopback.py
CONDA_ENV := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
DEMO ?= $(CURDIR)/runs/demo
DEMO_STEPS ?= 6
CHAOS_STRIKES ?= 100
# ONLY=ray or ONLY='not ray' takes one half of a suite. The halves can run side by side.
ONLY ?= ray or not ray
QUICK := not slow and not release
CONTROL_TESTS := tests/control tests/launchers tests/tiers
STORES := .venv-s3/.ready .venv-azure/.ready
# Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile these anew.
COMPILE := -m compileall -q orchestrator actors cli tests/support

.PHONY: setup demo test test-ray test-control test-rest test-slow test-release test-hosts test-s3 \
	test-xla test-oldest test-oldest-stores collect-release test-gpu test-gpu-bare chaos lint bench

setup: .venv/.ready

# torch goes first and alone: as a dependency with an open range, pip would take the largest build.
# Of timm, the tests use the optimizers alone, which do not need torchvision. Of verl, they use the
# checkpoint code and the trainer on CPUs, which work without its pin on an older transformers.
.venv/.ready: pyproject.toml constraints.txt
	@echo "Installing the libraries into .venv. The first time, this takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[deepspeed,hf,lightning,s3,gcs,azure,dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps timm \
		verl tensordict hydra-core omegaconf antlr4-python3-runtime codetiming orjson pyvers \
		TransferQueue pyzmq msgspec cachetools fastapi starlette uvicorn
	$(BIN)/python $(COMPILE)
	touch $@

.venv-s3/.ready:
	$(CONDA_ENV) "$(CURDIR)/.venv-s3" 'seaweedfs=4.18'
	touch $@

.venv-azure/.ready:
	npm install --prefix .venv-azure --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
	touch $@

# The oldest storage clients alone. Their tests put this folder before the libraries of .venv.
.venv-clients/.ready: pyproject.toml | .venv/.ready
	rm -rf .venv-clients
	$(BIN)/pip install --quiet --no-deps --target .venv-clients \
		$$($(BIN)/python tools/lower_bounds.py s3 gcs azure | grep -E 'fs|boto|azure')
	touch $@

# torch_xla works only with its own torch. That of conda-forge is a fifth the size of PyPI's.
.venv-xla/bin/python:
	$(CONDA_ENV) "$(CURDIR)/.venv-xla" python=3.11 'pytorch=2.9.1=cpu_generic*' pip numpy

.venv-xla/.ready: pyproject.toml constraints.txt | .venv-xla/bin/python
	grep -E '^(accelerate|hypothesis|peft|pytest|ray|torchdata|transformers)' constraints.txt \
		| xargs .venv-xla/bin/python -m pip install --quiet torch_xla==2.9.0 --editable .
	touch $@

.venv-oldest/bin/python:
	$(CONDA_ENV) "$(CURDIR)/.venv-oldest" python=3.12 'pytorch=2.9.1=cpu_generic*' pip

.venv-oldest/.ready: pyproject.toml constraints.txt | .venv-oldest/bin/python
	.venv-oldest/bin/python -m pip install --quiet --editable . \
		$$(grep -E '^(hypothesis|pytest|torchdata)' constraints.txt) \
		$$(.venv-oldest/bin/python tools/lower_bounds.py deepspeed hf lightning)
	.venv-oldest/bin/python $(COMPILE)
	touch $@

demo: setup
	@echo "== Training to step $(DEMO_STEPS), and saving to $(DEMO)"
	@$(LOCAL) $(BIN)/python examples/prompt_tuning.py --run "$(DEMO)" --steps $(DEMO_STEPS)
	@echo "== Resuming in a new job"
	@$(LOCAL) $(BIN)/python examples/prompt_tuning.py --run "$(DEMO)" --steps $$((2 * $(DEMO_STEPS)))
	@echo "== The checkpoints that were kept"
	@$(BIN)/orchestrator list "$(DEMO)"

# The core, the Trainer, simulations, and each engine's resume on real CPU ranks.
test: setup
	@echo "Running the tests in three parts, two at a time. Each part prints once it is done."
	@$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going test-ray test-rest test-control

test-ray: setup
	$(BIN)/python -m pytest -m '$(QUICK) and ray'

test-control: setup
	$(BIN)/python -m pytest -m '$(QUICK) and not ray' $(CONTROL_TESTS)

test-rest: setup
	$(BIN)/python -m pytest -m '$(QUICK) and not ray' $(addprefix --ignore=,$(CONTROL_TESTS))

# The other tests on real ranks, the manual and the package. It needs Prometheus, root and
# /dev/fuse. Set KUBERAY_CRDS to a folder of KubeRay's CRD files to check clusters/ against them.
test-slow: setup .venv-s3/.ready
	$(BIN)/python -m pytest -m 'slow and not release and ($(ONLY))'

# Power cuts and partitions, on hosts made of namespaces. It needs `unshare` and `ip`.
test-hosts: setup
	$(BIN)/python -m pytest tests/hosts

# The longest tests, which also need Chromium and the Hugging Face Hub.
# The matrix runs apart, because it needs an embedded Ray, and the hosts their own network. The oldest
# libraries lack some models and loading rules, and the old PEFT, as the oracle, loses biases or ties.
test-release: setup $(STORES) .venv-clients/.ready .venv-xla/.ready .venv-oldest/.ready
	SIMULATIONS=2000 FUZZ_ROUNDS=2000 $(BIN)/python -m pytest -m '' tests/restore/test_resume_matrix.py \
		tests/control/test_simulated.py tests/formats/test_malformed_input.py tests/publish/test_patch.py
	$(BIN)/python -m pytest -m release --ignore tests/restore/test_resume_matrix.py
	$(BIN)/python -m pytest -m release tests/hosts
	$(BIN)/python -m pytest -m release tests/storage/stores
	PYTHONPATH=$(CURDIR)/.venv-clients $(BIN)/python -m pytest -m 'not ray' tests/storage/stores -k 'not zonal'
	.venv-xla/bin/python -m pytest -m release tests/engines/xla
	.venv-oldest/bin/python -m pytest tests/test_lightning.py tests/export/test_adapters.py \
		tests/export/test_architectures.py \
		-k 'not (nomic or unet or vae or passes_over or biases or head-of-a-tie)'

# It finds each release test and its fixtures, and runs none.
collect-release: setup
	$(BIN)/python -m pytest --setup-plan --quiet -m release tests tests/storage/stores
	$(BIN)/python -m pytest --setup-plan --quiet -m release tests/hosts

# SeaweedFS, a GCS emulator and Azurite. It needs micromamba and npm.
test-s3: setup $(STORES)
	$(BIN)/python -m pytest -m '$(QUICK) and ($(ONLY))' tests/storage/stores

# The core's own tests run here too, since this is the oldest torch that the package accepts.
test-xla: setup .venv-xla/.ready
	.venv-xla/bin/python -m pytest -m '$(QUICK) and ($(ONLY))' -k 'not zero' tests/engines/xla \
		tests/test_checkpointer.py tests/state tests/restore/test_restore.py \
		tests/formats/test_our_format.py tests/save/test_fast_paths.py

# The lower bounds of pyproject.toml, on Python 3.12.
test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/python -m pytest -m '$(QUICK) and ($(ONLY))' tests/hf/test_trainer.py \
		tests/hf/test_hub.py tests/engines/test_engines.py tests/actors/test_launch.py

test-oldest-stores: setup $(STORES) .venv-clients/.ready
	PYTHONPATH=$(CURDIR)/.venv-clients $(BIN)/python -m pytest tests/storage/stores \
		-k 'without_conditional or forked or command_gives_up'

# It does not depend on `setup`, since a GPU machine may have no network.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/test_gpu.py

# The bare machine has no torchao, so it skips the tests that the second command runs.
test-gpu-bare: setup
	$(BIN)/python tools/bare_machine.py make test-gpu
	$(BIN)/python -m pytest tests/gpu/test_gpu_optimizers.py

# CHAOS_SEED chooses the order of the faults.
chaos: setup
	CHAOS_STRIKES=$(CHAOS_STRIKES) $(BIN)/python -m pytest -rP --show-capture=stdout -m release tests/hosts/test_chaos.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tools/check_types $(BIN)

# BENCH_DIR chooses the disk. With BENCH_TINY=1, the benchmarks only show that they run.
bench: setup .venv-s3/.ready
	for name in saving scaling coordinating planning uploading consolidating replicating recovering rl publishing; do \
		$(LOCAL) $(BIN)/python benchmarks/$$name.py || exit; \
	done
