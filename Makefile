PYTHON ?= python3
# The pins are for Python 3.11. A newer Python takes the newest releases, and so a newer JAX.
PINS = $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info[:2] == (3, 11)))")
VENV ?= .venv
BIN = $(VENV)/bin
OTHER_PYTHON ?= python3.12
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUT = runs/demo$(if $(filter file,$(origin MODEL)),,-$(notdir $(MODEL)))
# Where Linux allows it, the TPU compiler runs without a network.
OFFLINE = $(shell unshare -rn true 2> /dev/null && echo unshare -rn)
# The tests mostly wait for the compiler, so they ask it for less. A later JAX aborts on the second flag.
QUICK ?= $(shell $(BIN)/python -c "import importlib.metadata as m; print('yes' * m.version('jaxlib').startswith('0.10.'))")
UNOPTIMIZED = $(if $(QUICK),JAX_DISABLE_MOST_OPTIMIZATIONS=1 XLA_FLAGS=--xla_cpu_use_fusion_emitters=false)
# Packages are installed without bytecode, which is quicker, so the modules that are used must be able to write theirs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration lint test-full test-real-sizes test-other-python test-tpu-compiler test-gpu-compiler test-alfworld test-agentbench test-robots test-accelerator wheels bench pins surface

demo: $(VENV)/.core
	$(BIN)/jaxpo train grpo --model $(MODEL) \
	    --data sums:below=20 --chat --reward final_number --max-new-tokens 12 \
	    --batch-size 2 --group-size 8 --lr 1e-5 --schedule linear --steps 40 --out $(DEMO_OUT)

test: $(VENV)/.test
	$(UNOPTIMIZED) $(BIN)/pytest -q -n 2 --dist loadfile

test-integration: $(VENV)/.test
	$(UNOPTIMIZED) $(BIN)/pytest -q -n 2 --dist worksteal -m "integration and not slow"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# One after another: the benchmark needs the machine to itself.
test-full:
	$(MAKE) lint
	$(MAKE) test QUICK=
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "slow or integration" --ignore tests/test_real_sizes.py
	$(MAKE) test-real-sizes
	$(MAKE) test-other-python
	$(MAKE) test-gpu-compiler
	$(MAKE) test-tpu-compiler
	$(MAKE) test-alfworld
	$(MAKE) test-agentbench
	$(MAKE) test-robots
	$(MAKE) bench

# Alone, because they need 10 GB of memory.
test-real-sizes: $(VENV)/.test
	$(BIN)/pytest -q -s -m slow tests/test_real_sizes.py

# Without PyTorch, which is large; the comparisons with transformers, TRL and PEFT skip.
# Of the longer tests, it takes those that lean on the parts of JAX that change most.
test-other-python:
	$(MAKE) PYTHON=$(OTHER_PYTHON) VENV=.venv-other .venv-other/.test-core
	.venv-other/bin/pytest -q -n 2 --dist loadfile
	.venv-other/bin/pytest -q -n 2 -m "integration and not slow" tests/test_hosts.py tests/test_pure.py tests/planning

test-tpu-compiler:
	$(MAKE) VENV=.venv-tpu .venv-tpu/.test-tpu
	$(OFFLINE) .venv-tpu/bin/pytest -q -m slow tests/planning/test_tpu_compiler.py

# The venv has the versions of a common GPU image, so making it also checks that the bounds resolve beside them.
test-gpu-compiler:
	$(MAKE) PYTHON=$(OTHER_PYTHON) VENV=.venv-cuda PINS="-c constraints-gpu.txt" .venv-cuda/.test-cuda
	.venv-cuda/bin/pytest -q -m "slow or integration" tests/planning/test_gpu_compiler.py tests/test_accelerator_check.py \
	    tests/models/test_hub.py

# ALFWorld has a venv of its own, because it compiles a planner and brings many packages.
test-alfworld:
	$(MAKE) VENV=.venv-alfworld .venv-alfworld/.test-alfworld
	.venv-alfworld/bin/pytest -q -m slow tests/envs/test_alfworld.py \
	    "tests/benchmarks/test_smoke.py::test_every_arm_of_a_papers_study_runs[pats/paper]" \
	    "tests/benchmarks/test_smoke.py::test_every_arm_of_a_papers_study_runs[harness/paper]"

# So have Meta-World and robosuite, which bring MuJoCo and OpenCV. Rendering needs Debian's libosmesa6.
test-robots:
	$(MAKE) VENV=.venv-robots .venv-robots/.test-robots
	MUJOCO_GL=$${MUJOCO_GL:-osmesa} .venv-robots/bin/pytest -q -m slow tests/control/test_simulators.py \
	    tests/benchmarks/test_robomimic.py "tests/benchmarks/test_smoke.py::test_every_arm_of_a_papers_study_runs[reguide/paper]"

# With a MySQL server from conda-forge, and Debian as the OS tasks' system. It needs micromamba and mmdebstrap.
test-agentbench: $(VENV)/.test .venv-agentbench/mysql/bin/mysqld .venv-agentbench/image.tar
	PATH="$$PATH:$(CURDIR)/.venv-agentbench/mysql/bin" JAXPO_TEST_IMAGE=.venv-agentbench/image.tar \
	    $(BIN)/pytest -q -m "slow or integration" tests/benchmarks -k "agentbench or dbbench or rail"

.venv-agentbench/mysql/bin/mysqld:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-agentbench/mysql --channel conda-forge mysql-server=8

.venv-agentbench/image.tar:
	mkdir -p $(@D)
	mmdebstrap --quiet --variant=minbase --include=python3,procps bookworm $(@D)/partial.tar
	mv $(@D)/partial.tar $@

# In the machine's own Python, which must have JAX for its accelerator, and PyTorch. It installs and downloads nothing.
test-accelerator:
	$(PYTHON) -m benchmarks.accelerator $(CHECK)

# The small packages that a GPU image tends to lack, to carry to a machine without a network.
wheels:
	$(PYTHON) -m pip download --quiet --no-deps -c constraints.txt -d .wheels docstring-parser lazy-loader loky tensorboardX

# Tunix has a venv of its own, so that its dependencies stay out of the pins.
.venv-tunix/.installed:
	$(PYTHON) -m venv .venv-tunix
	.venv-tunix/bin/pip install --quiet --no-compile google-tunix==0.1.7
	@touch $@

# One missed target does not hide the other tables.
bench: export JAXPO_PYTHON = .venv-plain/bin/python
bench: $(VENV)/.bench .venv-tunix/.installed
	$(MAKE) VENV=.venv-plain .venv-plain/.core
	@failed=; for script in "step.py grpo --tunix .venv-tunix/bin/python $(BENCH)" "step.py dpo $(BENCH)" scaling.py sweep.py \
	    decoding.py rows.py turns.py sandbox.py chunks.py "step.py gsm8k $(BENCH)"; do \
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
$(VENV)/.%: pyproject.toml constraints.txt constraints-gpu.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile $(PINS) -e ".$(if $(filter core,$*),,[$*])"
	@touch $@
