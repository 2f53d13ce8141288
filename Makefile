# Shortcuts for contributors. run.py sets up .venv for each of them.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
WORKERS ?= auto
FUZZ ?= replies entries logs headers weights
FUZZ_SECONDS ?= 180
TARGETS ?= x86_64-linux-gnu.2.28 aarch64-linux-gnu.2.28 aarch64-macos.13.0

BIN := .venv/bin
CPP := $(shell find csrc tests -name '*.cpp' -o -name '*.h')
TEST := $(PYTHON) run.py test --numprocesses=$(WORKERS)

.PHONY: serve test test-slow test-all setup lint format sanitize fuzz wheels clean

serve:
	$(PYTHON) run.py serve $(MODEL) $(FLAGS)

test:
	$(TEST) $(FLAGS)

test-slow:
	$(TEST) -m slow $(FLAGS)

test-all:
	$(TEST) -m "" $(FLAGS)

setup:
	@$(PYTHON) run.py setup

# The stub has the extension's types, for mypy.
lint: setup
	$(BIN)/python -m nanobind.stubgen --quiet --module reprise.backends.cpu._native \
		--output-file src/reprise/backends/cpu/_native.pyi
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

# Instrumented kernels take several times as long to compile at -O3. The tiny models add windows,
# experts, the delta rule, adapters and encoders as the engine drives them. Red zones change sizes.
sanitize: SANITIZERS = -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
sanitize: SANITIZED = (backends and not (bytes_of_its_file or keep_their_size)) or share_out \
	or same_bits_alone or (adapters and test_caching) or (arrangement and (gemma4_text or qwen3_5_moe))
sanitize: setup
	CXX=g++ CXXFLAGS="$(SANITIZERS)" $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--upgrade --target build/sanitize .
	g++ -std=c++20 -O1 -g -fsanitize=thread -pthread -Icsrc \
		tests/native/races.cpp csrc/thread_pool.cpp -o build/sanitize/races
	build/sanitize/races
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		$(BIN)/pytest -p tests.native.sanitized --capture=sys --ignore tests/backends/cuda \
		tests/backends tests/engine/test_exactness.py tests/adapters/test_caching.py \
		tests/pooling/test_caching.py \
		-k "$(SANITIZED)" $(FLAGS)

# An input that fails is saved in build/fuzz. With its FUZZ, FLAGS=<that file> runs it again.
fuzz: setup
	$(BIN)/pip install --quiet atheris
	mkdir -p build/fuzz
	for name in $(FUZZ); do \
		nice $(BIN)/python -m tests.fuzz.run $$name -max_total_time=$(FUZZ_SECONDS) -timeout=60 \
			-max_len=128 -len_control=0 -artifact_prefix=build/fuzz/$$name- $(FLAGS) || exit; \
	done

# With a PYTHON of 3.12 or later, each wheel serves all of those. 3.11 needs wheels of its own.
wheels:
	$(PYTHON) -m venv --clear build/wheels
	build/wheels/bin/pip install --quiet $$($(PYTHON) -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"])')
	for target in $(TARGETS); do \
		REPRISE_TARGET=$$target build/wheels/bin/hatchling build --target wheel || exit; \
	done

clean:
	rm -rf .venv build dist src/reprise/backends/cpu/_native*
