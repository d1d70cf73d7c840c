# Each target sets up .venv by itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
PYTEST_ARGS ?=
BENCH_ARGS ?=
# pyenv runs only the version that is selected. Elsewhere the variable does nothing.
PYTHON_oldest ?= PYENV_VERSION=3.11 python3.11
PYTHON_newest ?= PYENV_VERSION=3.13 python3.13
PYTHON_lerobot ?= PYENV_VERSION=3.12 python3.12
RUN := .venv/bin/python
# pip is told to leave compiling to the first import, so that import must keep the result.
unexport PYTHONDONTWRITEBYTECODE

UPSTREAM := $(basename $(notdir $(wildcard tests/upstream/*.txt)))
DROP_INS := $(filter-out lerobot,$(UPSTREAM))
# The tests of the core: first those that lean on numba, numcodecs, numpy, zarr and Gymnasium, then the rest.
LIBRARY_TESTS := kernels layout schema maintenance sampling/test_reading.py buffer/test_lifecycle.py \
	buffer/test_pitfalls.py storage/test_zarr.py storage/test_uncommitted.py training/test_record.py
CORE_TESTS := kernels layout schema maintenance sampling buffer storage system mirrors training/test_record.py \
	training/test_pacing.py training/test_prefetch.py
core_tests = $(1:%=tests/%) tests/released/test_format_1.py
in_env = HF_HUB_OFFLINE=1 HF_HOME='$(CURDIR)/build/envs/$(1)/hub' \
	NUMBA_CACHE_DIR='$(CURDIR)/build/envs/$(1)/kernels' build/envs/$(1)/bin/python

.PHONY: demo check test test-local test-cluster test-upstream test-versions test-newest torture lint bench bench-scale bench-compat \
	bench-changes bench-datasets bench-goals bench-views bench-windows bench-cameras bench-reports bench-ray notebooks

demo: .venv/installed-atari
	$(RUN) examples/demo.py

# Before each commit. It leaves out what kills, races, simulates a disk, or imports other libraries' agents.
QUICK_TESTS := project/test_layers.py layout schema sampling maintenance system kernels/test_kernels.py \
	buffer/test_errors.py buffer/test_lifecycle.py buffer/test_pitfalls.py storage/test_zarr.py \
	storage/test_uncommitted.py formats/readers/test_endings.py released/test_format_1.py

check: lint
	$(RUN) -m pytest -q -n 2 $(QUICK_TESTS:%=tests/%) $(PYTEST_ARGS)

test: test-local test-cluster

test-local: .venv/installed-dev
	$(RUN) -m pytest $(PYTEST_ARGS)

# Ray and S3, in a network namespace that has only loopback.
test-cluster: .venv/installed-dev
	$(RUN) tests/loopback.py -m pytest tests/cluster $(PYTEST_ARGS)

# Libraries whose pins clash with ours get an environment each. `make test-upstream-xuance` runs one.
test-upstream: $(UPSTREAM:%=test-upstream-%)

test-upstream-%: build/envs/%/installed
	$(call in_env,$*) -m pytest $(wildcard tests/upstream/test_$**_upstream.py) $(PYTEST_ARGS)

.PRECIOUS: build/envs/%/installed
build/envs/%/installed: tests/upstream/%.txt pyproject.toml
	$(or $(PYTHON_$*),$(PYTHON)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --editable . pytest pytest-timeout -r $<
	test ! -f tests/upstream/$*.no-deps || $(@D)/bin/pip install --quiet --no-compile --no-deps -r tests/upstream/$*.no-deps
	touch $@

# The tests of the core, at both ends of the supported versions.
test-versions: test-versions-oldest test-versions-newest

test-versions-%: install-versions-%
	$(call in_env,$*) -m pytest $(call core_tests,$(CORE_TESTS)) $(PYTEST_ARGS)

# The part of `test-versions-newest` that CI has time for.
test-newest: install-versions-newest
	$(call in_env,newest) -m pytest $(call core_tests,$(LIBRARY_TESTS)) $(PYTEST_ARGS)

# It has no stamp, since the newest versions change without any file here changing.
install-versions-%:
	$(PYTHON_$*) -m venv build/envs/$* || { echo "Install that Python, or set PYTHON_$* to its path." >&2; false; }
	build/envs/$*/bin/pip install --quiet --disable-pip-version-check --no-compile --upgrade --upgrade-strategy eager \
		--editable . -r tests/versions/$*.txt

torture: .venv/installed-dev
	MMREPLAY_TORTURE=1 PYTHONPATH=tests/support $(RUN) -m pytest -p tally -n auto --dist worksteal --timeout 1800 \
		tests/storage/test_power_loss.py tests/storage/test_kill.py tests/buffer/test_interrupts.py \
		tests/mirrors/test_sync_crashes.py tests/storage/test_changes_*.py tests/buffer/test_state_machine.py \
		tests/released/test_format_1_changes.py $(PYTEST_ARGS)

# Saves their outputs, and takes the README's picture.
notebooks: .venv/installed-dev
	$(RUN) notebooks/refresh.py

lint: .venv/installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: .venv/installed-bench
	$(RUN) benchmarks/speed.py $(BENCH_ARGS)

bench-scale: .venv/installed-bench
	$(RUN) benchmarks/growth.py
	$(foreach part,long beyond-ram camera streams,$(RUN) benchmarks/scale.py $(part) &&) true
	$(RUN) benchmarks/stalls.py
	$(RUN) benchmarks/training.py
	$(RUN) benchmarks/checkpoint.py

bench-changes: .venv/installed-bench
	$(RUN) benchmarks/changes.py $(BENCH_ARGS)

bench-compat: .venv/installed-bench $(DROP_INS:%=build/envs/%/installed)
	$(RUN) benchmarks/data.py
	$(foreach name,$(DROP_INS),$(call in_env,$(name)) benchmarks/compat/run.py $(name) &&) true
	$(RUN) benchmarks/compat/run.py sb3 torchrl mpcrl oakemu
	$(RUN) benchmarks/compat/memory.py sb3
	$(RUN) benchmarks/compat/memory.py xuance

bench-datasets: .venv/installed-bench
	$(RUN) benchmarks/importing.py
	$(RUN) benchmarks/datasets.py

bench-goals: .venv/installed-bench
	$(RUN) benchmarks/goals.py

bench-views: .venv/installed-bench
	$(RUN) benchmarks/views.py $(BENCH_ARGS)

bench-windows: build/envs/lerobot/installed
	$(call in_env,lerobot) benchmarks/windows.py $(BENCH_ARGS)

bench-cameras: build/envs/lerobot/installed
	$(call in_env,lerobot) benchmarks/cameras.py $(BENCH_ARGS)

bench-reports: .venv/installed-bench
	$(RUN) benchmarks/reporting.py $(BENCH_ARGS)

bench-ray: .venv/installed-bench
	$(RUN) tests/loopback.py benchmarks/shards.py

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/installed-%: pyproject.toml
	$(RUN) -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
