PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# Compiling only the modules that get imported is faster than compiling all that pip installs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest format

demo: .venv/installed
	$(BIN)/zoo sweep examples/demo.yaml
	@printf '\nSee the curves with:\n  $(BIN)/tensorboard --logdir logs/demo\n'

test: .venv/installed-dev
	$(MAKE) -j2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: .venv/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

format: .venv/installed-dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# The xformers extra installs nothing outside Linux.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[xformers]'
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[xformers,dev]'
	touch .venv/installed $@
