PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q

.PHONY: install demo tools test test-slow test-cluster gpu lint docs lock

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo/demo.py

# The S3 and Azure servers for tests. Without them those tests skip, and say so.
tools:
	@test -x .tools/seaweedfs/bin/weed || micromamba create -q -y -p $(CURDIR)/.tools/seaweedfs -c conda-forge seaweedfs \
		|| echo "SeaweedFS could not be installed with micromamba, so the S3 tests will skip."
	@test -x .tools/azurite/node_modules/.bin/azurite-blob || npm install --silent --prefix .tools/azurite azurite@3 \
		|| echo "Azurite could not be installed with npm, so the Azure test will skip."

test: .venv/installed-dev tools
	$(PYTEST) -n auto --maxprocesses 4 --dist worksteal -m "not slow and not cluster and not gpu"

test-slow: .venv/installed-dev tools
	$(PYTEST) -n 2 --dist worksteal -m "slow and not cluster and not gpu"

test-cluster: .venv/installed-dev
	$(PYTEST) -m cluster

gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU was found.')"
	OUTLAST_TEST_GPUS=$${CUDA_VISIBLE_DEVICES:-0} $(PYTEST) -m gpu
	$(BIN)/python benchmarks/training.py --gpu --steps 100

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m outlast.job.reference > docs/settings.md

lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
