# Each target does its own set-up. docs/development.md describes them.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
CMAKE_FLAGS ?=
PREFIX ?= /usr/local
ARM_ANCHOR = start
SOAK_SECONDS = 1200
DEBIAN_CHECKS = package demo pip test
FUZZ_SECONDS = 5
ADAPTER = build/llama-adapter.so

VENV := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/keel/venv
PYTEST = "$(VENV)/bin/python" -m pytest
CTEST = ctest --output-on-failure --no-tests=error --parallel $$(nproc) --test-dir
# Python cannot load a sanitized libkeel.so, so these are the test files that do not try.
PROGRAM_TESTS = $$(grep -L libkeel tests/python/test_*.py)
export CMAKE_GENERATOR ?= Ninja

# $(call cmake_build,FOLDER,OPTIONS)
cmake_build = cmake -S . -B $(1) --log-level=WARNING $(2) $(CMAKE_FLAGS) && cmake --build $(1)
ASAN = -DKEEL_TESTS=ON -DKEEL_GPU=OFF -DKEEL_AMD_TARGETS=gfx1151 -DKEEL_SANITIZE=address,undefined
TSAN = -DKEEL_TESTS=ON -DKEEL_GPU=OFF -DKEEL_SANITIZE=thread
FUZZ = -DKEEL_TESTS=ON -DKEEL_GPU=OFF -DKEEL_FUZZ=ON -DKEEL_SANITIZE=address,undefined

.PHONY: all bench demo install package llama-adapter test test-all test-arm test-debian mutants
.PHONY: test-sanitized fuzz soak lint format clean test-build venv
.NOTPARALLEL:

all:
	@scripts/install-packages.sh build
	$(call cmake_build,build,-DKEEL_TESTS=OFF)

bench: all venv
	@test -n "$(LLAMA_BIN)" || { echo "Set LLAMA_BIN to the folder of llama-batched-bench; see docs/cpu.md." >&2; exit 2; }
	"$(VENV)/bin/python" bench/cpu_against_llama_cpp.py "$(LLAMA_BIN)" --out docs $(BENCH_FLAGS)

demo: all
	@scripts/demo.sh build/keel "$(MODEL)"

install: all
	cmake --install build --prefix "$(PREFIX)"

package:
	@scripts/install-packages.sh build package $(if $(PARTIAL),,amd_compiler)
	$(call cmake_build,build,-DKEEL_TESTS=OFF)
	cd build && cpack $(if $(PARTIAL),-D CPACK_KEEL_PARTIAL=ON)

llama-adapter:
	@scripts/build-llama-adapter.sh "$(LLAMA)" "$(ADAPTER)"

test: test-build venv
	$(CTEST) build
	$(PYTEST) -m "not slow"

test-sanitized:
	@scripts/install-packages.sh build test
	$(call cmake_build,build-asan,$(ASAN))
	$(CTEST) build-asan
	$(call cmake_build,build-tsan,$(TSAN))
	$(CTEST) build-tsan --label-regex threads

fuzz:
	@scripts/install-packages.sh build test fuzz
	cmake -S . -B build-fuzz --log-level=WARNING -DCMAKE_C_COMPILER=clang-19 $(FUZZ) $(CMAKE_FLAGS)
	cmake --build build-fuzz --target fuzzers
	scripts/fuzz.sh build-fuzz $(FUZZ_SECONDS) $(FUZZERS)

test-all: FUZZ_SECONDS = 60
test-all: test test-sanitized mutants fuzz
	@scripts/install-packages.sh browser package shells
	@scripts/install-python-packages.sh "$(VENV)" slow
	$(PYTEST) -m slow
	KEEL_BUILD=build-asan $(PYTEST) -m "not slow" $(PROGRAM_TESTS)
	KEEL_BUILD=build-tsan $(PYTEST) -m "not slow" tests/python/test_server_*.py

soak: all venv
	KEEL_SOAK_SECONDS=$(SOAK_SECONDS) $(PYTEST) --capture=no tests/python/test_soak.py

test-arm:
	@scripts/install-packages.sh build arm python
	scripts/test-arm.sh "$(MODEL)" "$(ARM_ANCHOR)"

test-debian: package
	@scripts/install-packages.sh debootstrap
	scripts/test-debian.sh $(DEBIAN_CHECKS)

mutants: venv
	@scripts/install-packages.sh build test
	cmake -S . -B build --log-level=WARNING -DKEEL_TESTS=ON $(CMAKE_FLAGS)
	"$(VENV)/bin/python" scripts/mutants.py

lint: test-build venv
	@scripts/install-packages.sh lint
	@scripts/lint.sh check "$(VENV)"

format: venv
	@scripts/install-packages.sh lint
	@scripts/lint.sh format "$(VENV)"

clean:
	rm -rf build build-arm build-asan build-fuzz build-tsan

test-build:
	@scripts/install-packages.sh build test
	$(call cmake_build,build,-DKEEL_TESTS=ON)

venv:
	@scripts/install-packages.sh python
	@scripts/install-python-packages.sh "$(VENV)"
