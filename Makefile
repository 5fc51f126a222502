PYTHON ?= python3.11
BIN := .venv/bin
INSTALLED := .venv/.installed
TOOLS := .venv/tools/bin/mc
# A machine with no network cannot run `make setup`, so there the GPU's check takes that machine's own Python.
CHECK_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,python3)
FOR_PYTHON ?= 3.12
# The suites that have targets of their own.
APART := --ignore tests/many_nodes --ignore tests/install

# Otherwise each of the tests' many processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-faults test-cluster test-install job-keys lint gpu-check gpu-bundle

setup: $(INSTALLED)

# torch goes first and alone, so that no other package picks its version or its build.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,causal,image,llm,mesh,mujoco]'
	touch $@

# The tests' S3 server and its client, and Compose to read its file. Without micromamba the tests look on the PATH.
$(TOOLS): | $(INSTALLED)
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(CURDIR)/.venv/tools -c conda-forge minio-server minio-client docker-compose; fi

demo: setup
	$(BIN)/raykiln run jobs/llm/demo.yaml

test: setup $(TOOLS)
	$(BIN)/python -m pytest -n 3 --dist loadgroup --no-loadscope-reorder -m "not faults" $(APART)

test-faults: setup $(TOOLS)
	$(BIN)/python -m pytest -m faults $(APART)

# It runs in a network namespace of its own, with no way out.
test-cluster: setup $(TOOLS)
	tests/many_nodes/install-programs
	RAYKILN_TEST_NETWORK=1 unshare $$([ "$$(id -u)" = 0 ] || echo --map-root-user) --net --mount \
		$(BIN)/python -m pytest tests/many_nodes $(ARGS)

# It downloads every dependency once, and installs them into new environments outside the checkout.
test-install: setup
	$(BIN)/python -m pytest tests/install $(ARGS)

job-keys: setup
	$(BIN)/python docs/job_keys.py

gpu-check:
	$(CHECK_PYTHON) benchmarks/gpu_check $(ARGS)

gpu-bundle:
	$(CHECK_PYTHON) -P benchmarks/gpu_check/bundle.py --python $(FOR_PYTHON) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
