PYTHON ?= python3
# The pins are for Python 3.11. A newer Python takes the newest releases, and so a newer JAX.
PINS = $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info[:2] == (3, 11)))")
VENV ?= .venv
BIN = $(VENV)/bin
OTHER_PYTHON ?= python3.12
ACCELERATOR ?= cuda
# Where Linux allows it, the TPU compiler runs without a network.
OFFLINE = $(shell unshare -rn true 2> /dev/null && echo unshare -rn)
# The tests mostly wait for the compiler, so they ask it for less. A later JAX aborts on the second flag.
QUICK ?= $(shell $(BIN)/python -c "import importlib.metadata as m; print('yes' * m.version('jaxlib').startswith('0.10.'))")
optimizing_at = $(if $(QUICK),XLA_FLAGS="--xla_backend_optimization_level=$(1) --xla_cpu_use_fusion_emitters=false")
# Packages are installed without bytecode, which is quicker, so the modules that are used must be able to write theirs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration lint test-full test-other-python test-tpu-compiler test-alfworld test-robots test-accelerator bench pins surface

demo: $(VENV)/.core
	$(BIN)/jaxpo train grpo --model HuggingFaceTB/SmolLM2-135M-Instruct \
	    --data sums:below=20 --chat --reward final_number --max-new-tokens 12 \
	    --batch-size 2 --group-size 8 --lr 1e-5 --schedule linear --steps 40 --out runs/demo

test: $(VENV)/.test
	$(call optimizing_at,0) $(BIN)/pytest -q -n 2 --dist loadfile

test-integration: $(VENV)/.test
	$(call optimizing_at,1) $(BIN)/pytest -q -n 2 --dist worksteal -m "integration and not slow"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# One after another: the benchmark needs the machine to itself.
test-full:
	$(MAKE) lint
	$(MAKE) test QUICK=
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "slow or integration"
	$(MAKE) test-other-python
	$(MAKE) test-tpu-compiler
	$(MAKE) test-alfworld
	$(MAKE) test-robots
	$(MAKE) bench

# Without PyTorch, which is large; the comparisons with transformers, TRL and PEFT skip.
# Of the longer tests, it takes those that lean on the parts of JAX that change most.
test-other-python:
	$(MAKE) PYTHON=$(OTHER_PYTHON) VENV=.venv-other .venv-other/.test-core
	.venv-other/bin/pytest -q -n 2 --dist loadfile
	.venv-other/bin/pytest -q -n 2 -m "integration and not slow" tests/test_hosts.py tests/test_pure.py tests/planning

test-tpu-compiler:
	$(MAKE) VENV=.venv-tpu .venv-tpu/.test-tpu
	$(OFFLINE) .venv-tpu/bin/pytest -q -m slow tests/planning/test_tpu_compiler.py

# ALFWorld has a venv of its own, because it compiles a planner and brings many packages.
test-alfworld:
	$(MAKE) VENV=.venv-alfworld .venv-alfworld/.test-alfworld
	.venv-alfworld/bin/pytest -q -m slow tests/envs/test_alfworld.py

# So have Meta-World and robosuite, which bring MuJoCo and OpenCV.
test-robots:
	$(MAKE) VENV=.venv-robots .venv-robots/.test-robots
	.venv-robots/bin/pytest -q -m slow tests/control/test_simulators.py

# On a machine with a GPU, or with ACCELERATOR=tpu. Naming the platform makes a missing device an error.
test-accelerator: export JAX_PLATFORMS = $(if $(filter tpu,$(ACCELERATOR)),tpu,cuda),cpu
test-accelerator: PEER = $(if $(filter tpu,$(ACCELERATOR)),--trl)
test-accelerator:
	$(MAKE) VENV=.venv-$(ACCELERATOR) PINS= .venv-$(ACCELERATOR)/.test-$(ACCELERATOR)
	.venv-$(ACCELERATOR)/bin/pytest -q -m slow tests/test_accelerator.py
	for name in grpo dpo gsm8k; do .venv-$(ACCELERATOR)/bin/python benchmarks/step.py $$name --no-targets $(PEER) || exit; done

# Tunix has a venv of its own, so that its dependencies stay out of the pins.
.venv-tunix/.installed:
	$(PYTHON) -m venv .venv-tunix
	.venv-tunix/bin/pip install --quiet --no-compile google-tunix==0.1.7
	@touch $@

# One missed target does not hide the other tables.
bench: $(VENV)/.bench .venv-tunix/.installed
	@failed=; for script in "step.py grpo --tunix .venv-tunix/bin/python $(BENCH)" "step.py dpo $(BENCH)" scaling.py sweep.py \
	    rows.py turns.py sandbox.py chunks.py "step.py gsm8k $(BENCH)"; do \
	    echo "benchmarks/$$script"; $(BIN)/python benchmarks/$$script || failed="$$failed [$$script]"; \
	done; test -z "$$failed" || { echo "Failed:$$failed" >&2; exit 1; }

# After adding a public name or a flag.
surface: $(VENV)/.test
	$(BIN)/python -m tests.release.surface

# Record the versions installed in the venv.
pins: $(VENV)/.test $(VENV)/.lint $(VENV)/.bench
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'jaxpo needs Python 3.11 or newer: set PYTHON.')"
	$(PYTHON) -m venv $(VENV)

# .core is the package alone; any other stamp adds the extra of its name.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile $(PINS) -e ".$(if $(filter core,$*),,[$*])"
	@touch $@
