PYTHON ?= python3.11
BIN := .venv/bin
INSTALLED := .venv/.installed
TOOLS := .venv/tools/bin/minio

.PHONY: setup demo test test-faults lint

setup: $(INSTALLED)

# torch goes first and alone, so that no other package picks its version or its build.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,mesh,mujoco]'
	touch $@

# The S3 server of the tests. Without micromamba they look on the PATH, and else skip.
$(TOOLS): | $(INSTALLED)
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(CURDIR)/.venv/tools -c conda-forge minio-server; fi

demo: setup
	$(BIN)/raykiln run jobs/llm/demo.yaml

test: setup $(TOOLS)
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not faults"

test-faults: setup $(TOOLS)
	$(BIN)/python -m pytest -m faults

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
