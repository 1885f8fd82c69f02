# Everything is installed into $(VENV) and built in build/. The manual lists the targets.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell OMP_NUM_THREADS= nproc)
# Tests spend much of their time waiting, and each worker starts several ranks.
WORKERS ?= $(shell echo $$(($(JOBS) / 2 + 2 < 8 ? $(JOBS) / 2 + 2 : 8)))
LABEL_STUDIO ?= build/label-studio/bin/label-studio

BIN := $(abspath $(VENV))/bin
override PYTHON := $(shell command -v $(PYTHON))
export PATH := $(BIN):$(PATH)
# Every rank of every test would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile
CMAKE := $(BIN)/cmake
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error -j $(JOBS)

LOCK := requirements/lock.txt
PYTHON_BUILD := build/python-$(notdir $(VENV))
SOURCES := $(shell find CMakeLists.txt include src bindings -type f) pyproject.toml \
	python/_instep_autoload.py $(shell find python -type d -not -name __pycache__)

.PHONY: demo install test test-slow test-all build-cpp test-cpp test-python test-gpu test-torch \
	build-sanitized test-sanitized test-wheel test-label-studio test-flower soak lint docs lock \
	bench-mpi bench-intel-mpi clean

demo: install
	$(BIN)/instep run --ranks 3 examples/surviving_digits.py $(ARGS)
	$(BIN)/python -m torch.distributed.run --standalone --nproc-per-node 2 examples/ddp_digits.py $(ARGS)

install: $(VENV)/instep.stamp

test: test-cpp test-python

test-slow: build-cpp install $(VENV)/test.stamp
	$(CTEST) --test-dir build/cpp -L slow
	$(PYTEST) -m slow $(ARGS)

test-all:
	.ci/run --all

build-cpp: $(VENV)/cmake.stamp
	$(CMAKE) -S . -B build/cpp -G Ninja -DINSTEP_DEVELOP=ON
	$(CMAKE) --build build/cpp -j $(JOBS)

test-cpp: build-cpp
	$(CTEST) --test-dir build/cpp -LE slow

test-python: install $(VENV)/test.stamp
	$(PYTEST) -m 'not slow' $(ARGS)

# Needs no network: torch, pytest and the build tools are borrowed from $(PYTHON).
test-gpu: | $(BIN)/python
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(PIP) --no-index --no-build-isolation --no-deps -e . -Cbuild-dir=$(PYTHON_BUILD)
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)
	$(BIN)/python benchmarks/guard_cost.py --cuda --turns 40

# The quick Python tests on another torch from PyPI: TORCH=2.9, or the newest.
OTHER := build/torch-$(or $(TORCH),newest)
test-torch:
	$(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/python -m pip install --quiet --upgrade 'torch$(if $(TORCH),==$(TORCH).*)'
	rm -rf $(OTHER)-venv
	$(MAKE) PYTHON=$(abspath $(OTHER))/bin/python VENV=$(OTHER)-venv test-python

build-sanitized: $(VENV)/cmake.stamp
	set -e; for kind in thread address,undefined; do \
		$(CMAKE) -S . -B build/$${kind%,*} -G Ninja -DINSTEP_DEVELOP=ON -DINSTEP_SANITIZE=$$kind \
			-DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1"; \
		$(CMAKE) --build build/$${kind%,*} -j $(JOBS) --target instep_tests; \
	done

# The Huge tests would take the sanitizers minutes, and gigabytes of shadow memory.
test-sanitized: build-sanitized
	$(CTEST) --test-dir build/thread -E Huge
	$(CTEST) --test-dir build/address -E Huge

test-wheel: $(VENV)/demo.stamp
	.ci/wheel

# Label Studio calls GitHub whatever its settings say, so it gets a network with only loopback.
test-label-studio: install $(VENV)/test.stamp $(LABEL_STUDIO)
	LABEL_STUDIO=$(abspath $(LABEL_STUDIO)) unshare --net --map-root-user sh -c \
		'ip link set lo up && $(BIN)/python -m pytest tests/python/test_active_label_studio.py $(ARGS)'

build/label-studio/bin/label-studio:
	$(PYTHON) -m venv build/label-studio
	build/label-studio/bin/python -m pip install --quiet 'label-studio==1.23.*'

# Flower's real SuperLink and SuperNodes, in networks of their own. It needs nftables.
test-flower: install $(VENV)/test.stamp
	FLOWER_NETWORK=1 unshare --net --map-root-user sh -c \
		'ip link set lo up && $(BIN)/python -m pytest tests/python/test_flower_network.py $(ARGS)'

soak: build-cpp install
	build/cpp/tests/cpp/instep_soak $(ARGS)
	$(BIN)/python tests/soak/differential.py
	$(BIN)/python tests/soak/differential.py --backend guarded
	$(BIN)/python tests/soak/lost_ranks.py

lint: install build-cpp $(VENV)/lint.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports
	git ls-files '*.cpp' '*.hpp' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/python .ci/clang_tidy.py build/cpp $(PYTHON_BUILD) $(ARGS)

docs: $(VENV)/docs.stamp
	$(BIN)/mkdocs build --strict

# Keeps the pins that still fit. ARGS=--upgrade takes the newest releases.
lock: | $(BIN)/python
	$(PIP) uv
	$(BIN)/python -m uv pip compile --quiet --universal --python-version 3.10 --prerelease disallow \
		--system-certs --no-annotate --custom-compile-command 'make lock' -o $(LOCK) $(ARGS) \
		--extra examples pyproject.toml $(filter-out $(LOCK),$(wildcard requirements/*.txt))

bench-mpi: install build-cpp $(VENV)/test.stamp
	$(BIN)/python benchmarks/versus_mpi.py build/cpp/benchmarks/versus_mpi $(ARGS)

bench-intel-mpi: install $(VENV)/test.stamp
	$(PIP) --no-deps --no-warn-script-location --prefix build/intel-mpi impi-rt impi-devel
	$(CMAKE) -S . -B build/cpp -G Ninja -DINSTEP_DEVELOP=ON -DINSTEP_INTEL_MPI=$(CURDIR)/build/intel-mpi
	$(CMAKE) --build build/cpp -j $(JOBS) --target versus_intel_mpi
	$(BIN)/python benchmarks/versus_mpi.py build/cpp/benchmarks/versus_intel_mpi \
		--intel build/intel-mpi --plot build/versus-intel-mpi.png $(ARGS)

clean:
	rm -rf build $(VENV)

# If $(PYTHON) has torch, the environment borrows that Python's packages, and installs the rest.
PRINT_TORCH_HOME := import importlib.util, pathlib; torch = importlib.util.find_spec("torch"); \
	print(pathlib.Path(torch.origin).parents[1] if torch else "")
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c '$(PRINT_TORCH_HOME)' \
		> "$$($@ -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"

$(VENV)/pins.txt: $(LOCK) | $(BIN)/python
	$(BIN)/python requirements/pins.py < $< > $@

.DELETE_ON_ERROR:

$(VENV)/demo.stamp $(VENV)/test.stamp: $(VENV)/%.stamp: requirements/%.txt $(VENV)/pins.txt
	$(PIP) -c $(VENV)/pins.txt -r $<
	touch $@

# Programs are never borrowed, since a borrowed package puts none into $(BIN).
$(VENV)/cmake.stamp $(VENV)/lint.stamp $(VENV)/docs.stamp: $(VENV)/%.stamp: requirements/%.txt $(LOCK) | $(BIN)/python
	$(PIP) $(if $(wildcard $@),,--ignore-installed) -c $(LOCK) -r $<
	touch $@

$(VENV)/instep.stamp: $(VENV)/cmake.stamp $(VENV)/demo.stamp $(SOURCES)
	$(PIP) --no-build-isolation --no-deps -e . -Cbuild-dir=$(PYTHON_BUILD)
	touch $@
