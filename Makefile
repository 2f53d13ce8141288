# `make serve` and `make test` set up everything that they need, in .venv.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
FUZZ ?= replies entries logs
FUZZ_SECONDS ?= 180

BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f)
STUB := src/reprise/backends/cpu/_native.pyi
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --maxprocesses=8 --dist=loadfile --durations=10
BUILD_REQUIRES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")

# Without bytecode, every process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow test-all sanitize fuzz lint format clean

serve: $(VENV)/.built
	$(BIN)/reprise serve $(MODEL) $(FLAGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(FLAGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(FLAGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(FLAGS)

# Two tiny models add windows, experts and the delta rule as the engine drives them.
sanitize: SANITIZED = backends or (arrangement and (gemma4_text or qwen3_5_moe))
sanitize: build/sanitize/.built | $(BIN)/pytest
	$(CXX) -std=c++20 -O1 -g -fsanitize=thread -pthread -Icsrc \
		tests/native/races.cpp csrc/thread_pool.cpp -o build/sanitize/races
	build/sanitize/races
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		$(BIN)/pytest -p tests.native.sanitized --capture=sys --ignore tests/backends/cuda \
		tests/backends tests/engine/test_exactness.py -k "$(SANITIZED)" $(FLAGS)

# An input that fails is saved in build/fuzz. With its FUZZ, FLAGS=<that file> runs it again.
fuzz: | $(BIN)/pytest
	$(BIN)/pip install --quiet atheris
	mkdir -p build/fuzz
	for name in $(FUZZ); do \
		nice $(BIN)/python -m tests.fuzz.run $$name -max_total_time=$(FUZZ_SECONDS) -timeout=60 \
			-max_len=128 -len_control=0 -artifact_prefix=build/fuzz/$$name- $(FLAGS) || exit; \
	done

lint: $(VENV)/.dev $(STUB)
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
	rm -rf $(VENV) build dist $(STUB)

lint format: CPP = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

# The extension's types, for mypy.
$(STUB): $(VENV)/.built
	$(BIN)/python -m nanobind.stubgen --quiet --module reprise.backends.cpu._native --output-file $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# For targets that need the tools, but must not rebuild the extension that is installed.
$(BIN)/pytest:
	$(MAKE) $(VENV)/.dev

# The build's tools stay in the environment, so that a rebuild compiles only what has changed.
$(VENV)/.built: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	@echo "Installing into $(VENV) and compiling the kernels. This takes a few minutes."
	$(BIN)/python -c '$(BUILD_REQUIRES)' > $(VENV)/build-requires.txt
	$(BIN)/pip install --quiet --requirement $(VENV)/build-requires.txt cmake ninja
	$(BIN)/pip install --quiet --no-build-isolation -C 'build-dir=build/{wheel_tag}' --editable .
	touch $@

build/sanitize/.built: CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D)/site \
		-C build-dir=$(@D)/address -C cmake.build-type=None -C install.strip=false \
		-C cmake.define.REPRISE_SANITIZE=address,undefined,float-cast-overflow .
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.built
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
