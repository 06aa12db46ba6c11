PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find native -type f) CMakeLists.txt

.PHONY: build bench

build: $(VENV)/.built

# Set-up talks on stderr, so that `make -s bench` prints only its result on stdout.
$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt >&2
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/package -e . >&2
	touch $@

bench: build
	$(BIN)/python benchmarks/$(NAME).py
