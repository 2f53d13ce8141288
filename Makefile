# `make serve` and `make test` set up everything that they need, in .venv.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f)

.PHONY: serve test lint format clean

serve: $(VENV)/.built
	$(BIN)/reprise serve $(MODEL) $(FLAGS)

test: $(VENV)/.dev
	$(BIN)/pytest $(FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf $(VENV) build dist

lint format: CPP = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.built
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
