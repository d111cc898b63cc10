PYTHON ?= python3
PYTHONS := 3.11 3.12 3.13
PLATFORMS := aarch64-apple-darwin aarch64-manylinux_2_28 x86_64-manylinux_2_28
BIN := .venv/bin
# pip compiles the bytecode of what it installs, which halves TensorFlow's import time.
INSTALL ?= $(BIN)/pip install --compile
# compileall follows no link, so the four folders that are linked into fedpace/ are named too.
SOURCES := fedpace common client server data_prep

.PHONY: demo test lint docs install constraints check-wheels

demo: .venv/.installed
	$(BIN)/fedpace demo

# One worker more than 2 cores, since tests of real processes spend much of their time waiting.
# The whole suite goes out file by file, so that a file's tests share their runs and compiled models.
# OpenBLAS's idle threads must not spin on the cores that the other workers need.
test: .venv/.installed-dev
	OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -n 3 --dist $(if $(ARGS),worksteal,loadfile) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/python -m manual
	$(BIN)/mkdocs build --strict

install: .venv/.installed

constraints: .venv/.installed
	$(BIN)/uv pip compile --quiet --universal --python-version $(firstword $(PYTHONS)) --all-extras \
		--no-header --no-annotate pyproject.toml -o constraints.txt

check-wheels: .venv/.installed
	@for platform in $(PLATFORMS); do for python in $(PYTHONS); do \
		echo "Python $$python on $$platform"; \
		MACOSX_DEPLOYMENT_TARGET=12.0 $(BIN)/uv pip install --quiet --dry-run --only-binary :all: \
			--python-platform $$platform --python-version $$python \
			--target build/nothing-installed -c constraints.txt -r pyproject.toml \
			--extra simulation --extra jax --extra tensorboard || exit; \
	done; done

$(BIN)/pip:
	@found=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') || exit; \
	case " $(PYTHONS) " in *" $$found "*) ;; *) \
		echo "fedpace needs Python $(firstword $(PYTHONS)) to $(lastword $(PYTHONS)), and $(PYTHON) is $$found." \
			"Name another, as in: make demo PYTHON=python$(lastword $(PYTHONS))" >&2; exit 1;; \
	esac
	$(PYTHON) -m venv .venv

.venv/.installed: EXTRAS :=
.venv/.installed-dev: EXTRAS := [dev,simulation,jax,tensorboard,pretrained]
.venv/.installed .venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(INSTALL) --quiet -c constraints.txt -e '.$(EXTRAS)'
	$(BIN)/python -m compileall -q $(SOURCES)
	touch .venv/.installed $@
