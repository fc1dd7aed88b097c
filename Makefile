PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lab bench setup lint export

demo: setup
	@echo "The demo searches one layer and one k, to be quick. Plain 'drno run' searches the full grid."
	$(BIN)/drno run --layers 12 --ks 3 $(ARGS)

lab: setup
	$(BIN)/jupyter lab nbs/index.ipynb

test: lint
	store=$$(mktemp -d) && trap 'rm -rf "$$store"' EXIT && DRNO_HOME=$$store OMP_NUM_THREADS=1 nbdev_test --n-workers 2
	OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/exported.py

export: setup
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

bench: setup
	bench/setup.sh
	$(BIN)/python -m bench $(ARGS)

setup: .venv/installed

.venv/installed: settings.ini constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[notebooks,ray,dev]'
	touch $@
