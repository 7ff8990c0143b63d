PYTHON ?= python3
BIN := .venv/bin
LOCAL := $(BIN)/python tools/loopback.py
DEMO ?= $(CURDIR)/runs/demo
DEMO_STEPS ?= 6

.PHONY: setup demo test test-slow lint bench

setup: .venv/.ready

# torch goes first and alone: as a dependency with an open range, pip would take the largest build.
.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[deepspeed,hf,s3,gcs,dev]'
	touch $@

demo: setup
	$(LOCAL) $(BIN)/python examples/prompt_tuning.py --run "$(DEMO)" --steps $(DEMO_STEPS)
	$(LOCAL) $(BIN)/python examples/prompt_tuning.py --run "$(DEMO)" --steps $$((2 * $(DEMO_STEPS)))
	$(BIN)/orchestrator list "$(DEMO)"

test: setup
	$(BIN)/python -m pytest

test-slow: setup
	$(BIN)/python -m pytest tests/slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tools/check_types $(BIN)

bench: setup
	$(LOCAL) $(BIN)/python benchmarks/saving.py
	$(LOCAL) $(BIN)/python benchmarks/consolidating.py
