# make demo | test | test-python | test-sanitizers | test-gpu | test-wheel | test-installs | fuzz | lint | format
#      | docs | fill-test-cache | save-for-gpu | build | clean
#
# Each makes .venv, installs what it needs and builds. With PYTHON=/path/to/python it uses that environment as it is,
# and installs and downloads nothing. ARGS goes to the demo, to pytest or to libFuzzer.
# OP names a folder of tests/ops, and limits the Python tests to it: make test-gpu OP=attention.

.PHONY: demo test test-python test-sanitizers test-gpu test-wheel test-installs fuzz lint format docs clean
.PHONY: fill-test-cache save-for-gpu build build-stand-in build-tests
.NOTPARALLEL:

ifdef PYTHON
BUILD := build/existing
export PATH := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
BUILD := build/venv
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are installed without bytecode. Unless the first import may save it, every process compiles JAX again.
unexport PYTHONDONTWRITEBYTECODE
needs = $(addprefix .venv/has-,$(1))
# .venv has every package that the tests use, so a test that skips there shows a fault.
NO_SKIPS := --no-skips
endif

CXX_FILES = $(shell find $(wildcard benchmarks cmake examples src tests) \
                         -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
GTEST_SOURCE := $(CURDIR)/build/googletest/usr/src/googletest
PYTEST = $(PYTHON) -m pytest -q -n auto --maxprocesses $(if $(OP),16,8) --dist worksteal $(addprefix tests/ops/,$(OP))
TEST_KERNELS := $(or $(CUBIND_TEST_CACHE_DIR),$(CURDIR)/build/test-kernels)
ARCH := sm_90a
SANITIZED := $(BUILD)/sanitized
CLANG := clang++
SANITIZERS := address thread

demo: build
	$(PYTHON) -m cubind demo $(ARGS)

test: build-tests
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(PYTEST) $(NO_SKIPS) $(ARGS)

test-python: build-stand-in
	$(PYTEST) $(NO_SKIPS) $(ARGS)

test-sanitizers: build-stand-in
	$(foreach name,$(SANITIZERS),$(call configure_sanitized,$(name)) &&) true
	printf '%s\n' $(SANITIZERS) | xargs -P 2 -I {} sh -c \
	  'cmake --build $(SANITIZED)/{} --target cubind_tests && ctest --test-dir $(SANITIZED)/{} --output-on-failure'

# A folder of inputs grows for each target. An input that fails is written beside it.
fuzz: build-stand-in
	CXX=$(CLANG) $(call configure_sanitized,fuzzer) -DCMAKE_CXX_FLAGS=-O1
	cmake --build $(SANITIZED)/fuzzer --target cubind_fuzz
	cd $(SANITIZED)/fuzzer && for target in $(or $(TARGETS),$$(./cubind_fuzz)); do \
	  ./cubind_fuzz --$$target inputs/$$target -artifact_prefix=inputs/$$target- -timeout=20 -max_total_time=60 $(ARGS) \
	  || exit 1; done

# A run for one op keeps its kernels, so the next run compiles only what has changed.
ifdef OP
test-gpu: export CUBIND_TEST_CACHE_DIR := $(TEST_KERNELS)
endif
test-gpu: $(call needs,test) build
	$(PYTEST) --gpu $(ARGS)

# With no GPU, this compiles the kernels that the op's tests use by default. Those of other knobs wait for test-gpu.
fill-test-cache: $(call needs,test) build
	$(PYTHON) -m cubind cache fill --arch $(ARCH) --dir "$(TEST_KERNELS)" tests/fill_cache.py tests/ops/$(OP)

# For a GPU machine without CuTe DSL's compiler, where test-gpu then takes CUBIND_TEST_SAVED_DIR=build/saved.
save-for-gpu: $(call needs,test) build
	rm -rf build/saved
	CUBIND_TEST_SAVED_DIR=build/saved $(PYTHON) -m pytest -q --long -m saves $$(grep -rl --include='test_*.py' mark.saves tests) $(ARGS)

# These two make environments of their own, so they download packages even with PYTHON. The first packs what is built.
test-wheel: build-stand-in
	rm -rf build/packed
	$(PYTHON) -m pip wheel --quiet --no-deps --no-build-isolation -C build-dir=$(BUILD) -C build.targets=_core \
	  -w build/packed .
	CUBIND_TEST_WHEEL=$$(ls build/packed/*.whl) $(PYTHON) -m pytest -q -s tests/slow/installs/test_wheel.py $(ARGS)

test-installs: build-stand-in
	$(PYTHON) -m pytest -v tests/slow/installs $(ARGS)

# clang-tidy needs a command for each source, without g++'s precompiled headers. mypy needs the built stub.
lint: $(call needs,lint actionlint) build-stand-in
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff check
	ruff format --check
	lint-imports
	@if command -v actionlint; then actionlint .github/workflows/*; else echo "With no actionlint, workflows are not checked."; fi
	mypy
	$(CONFIGURE) -B $(BUILD)/lint -DCUBIND_PYTHON=ON $(WITH_TESTS) -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	@echo clang-tidy
	@$(PYTHON) cmake/tidy.py $(BUILD)/lint $(filter %.cpp,$(CXX_FILES))

format: $(call needs,lint)
	@clang-format -i $(CXX_FILES)
	ruff check --select I --fix
	ruff format

docs: $(call needs,docs) build
	mkdocs build --strict --site-dir build/site

CONFIGURE = cmake -S . -G Ninja --log-level=WARNING \
            -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
WITH_TESTS = -DCUBIND_TESTS=ON -DCUBIND_GTEST_SOURCE="$$(ls -d "$(GTEST_SOURCE)" 2> /dev/null)"

# One build serves the package and the C++ tests. It puts the extension in python/cubind.
define build_with
	$(CONFIGURE) -B $(BUILD) -DCUBIND_PYTHON=ON $(1) $(CMAKE_ARGS)
	cmake --build $(BUILD) --target _core $(2)
	cmake --install $(BUILD) --prefix python > /dev/null
endef

# Not optimized, and with each target's sources as one file, which takes a fraction of the time.
configure_sanitized = $(CONFIGURE) -B $(SANITIZED)/$(1) $(WITH_TESTS) -DCUBIND_SANITIZER=$(1) -DCMAKE_BUILD_TYPE=None \
                      -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
                      -DCUBIND_PORTABLE_FROM="$(CURDIR)/$(BUILD)"

build: $(call needs,package)
	$(call build_with,-DCUBIND_TESTS=OFF)

build-stand-in: $(call needs,test googletest)
	$(call build_with,$(WITH_TESTS),cubind_stand_in)

build-tests: build-stand-in
	@ninja -C $(BUILD) -t query cubind_tests > /dev/null 2>&1 || \
	  { echo "The C++ tests need GoogleTest (libgtest-dev, gtest-devel). make test-python runs the rest."; exit 1; }
	cmake --build $(BUILD)

clean:
	rm -rf build python/cubind/include python/cubind/lib python/cubind/*.so python/cubind/_core.pyi

INSTALLER ?= .venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check
EXTRAS = $(if $(shell nvidia-smi -L 2> /dev/null | grep GPU),jax-cuda,jax)

.venv/has-pip:
	python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cubind needs python3 to be 3.11 or later")'
	python3 -m venv .venv
	$(INSTALLER) 'pip>=25.1'
	@touch $@

# It is a faster INSTALLER, but does not read pip's settings.
.venv/has-uv: .venv/has-pip
	$(INSTALLER) uv
	@touch $@

# This installs the dependencies, the command and a link to python/cubind. It compiles nothing.
.venv/has-package: pyproject.toml .venv/has-pip
	$(INSTALLER) --group build
	$(INSTALLER) --group build --no-build-isolation -C wheel.cmake=false -C wheel.py-api= -C editable.mode=inplace \
	  -e '.[$(EXTRAS)]'
	@touch $@

.venv/has-test: .venv/has-package
	$(INSTALLER) --group test
	$(INSTALLER) --no-deps 'nvidia-cutlass==4.2.*'
	@touch $@

.venv/has-lint .venv/has-docs: .venv/has-%: .venv/has-package
	$(INSTALLER) --group $*
	@touch $@

# Its makers do not put it on PyPI.
.venv/has-actionlint: .venv/has-pip
	@command -v actionlint > /dev/null || ! command -v micromamba > /dev/null || \
	  (micromamba create -qy -p "$(CURDIR)/.venv/actionlint" -c conda-forge actionlint=1.7.12 && \
	   ln -sf ../actionlint/bin/actionlint .venv/bin/ && touch $@) || true

# GoogleTest is not on PyPI. Where it is not installed, Debian and Ubuntu hand out its sources without root.
.venv/has-googletest: .venv/has-pip
	@echo '#include <gtest/gtest.h>' | $(CXX) -std=c++20 -E -x c++ - > /dev/null 2>&1 && touch $@ || \
	  (mkdir -p build && cd build && apt-get download googletest && dpkg -x googletest_*.deb googletest) || true
