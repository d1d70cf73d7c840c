# Each target sets up .venv by itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
PYTEST_ARGS ?=
RUN := .venv/bin/python

.PHONY: demo test lint

demo: .venv/installed-atari
	$(RUN) examples/demo.py

test: .venv/installed-dev
	$(RUN) -m pytest $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/installed-%: pyproject.toml
	$(RUN) -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
