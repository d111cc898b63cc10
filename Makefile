PYTHON ?= python3
BIN := .venv/bin
# pip compiles the bytecode of what it installs, which halves TensorFlow's import time.
INSTALL ?= $(BIN)/pip install --compile
PACKAGES := fedpace common client server data_prep

.PHONY: demo test lint install constraints

demo: .venv/.installed
	$(BIN)/fedpace demo

# One worker more than 2 cores, since tests of real processes spend much of their time waiting.
test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

constraints: .venv/.installed
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras \
		--no-header --no-annotate pyproject.toml -o constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fedpace needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.installed: EXTRAS :=
.venv/.installed-dev: EXTRAS := [dev,simulation,jax,tensorboard]
.venv/.installed .venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(INSTALL) --quiet -c constraints.txt -e '.$(EXTRAS)'
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch .venv/.installed $@
