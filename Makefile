# Everything is installed into $(VENV) and built in build/. See the README for the targets.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
LABEL_STUDIO ?= build/label-studio/bin/label-studio

BIN := $(abspath $(VENV))/bin
override PYTHON := $(shell command -v $(PYTHON))
export PATH := $(BIN):$(PATH)
PIP := $(BIN)/python -m pip install --quiet
CMAKE := $(BIN)/cmake
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error -j $(JOBS)

PYTHON_BUILD := build/python-$(notdir $(VENV))
SOURCES := $(shell find CMakeLists.txt include src bindings -type f) pyproject.toml \
	python/_instep_autoload.py $(shell find python -type d -not -name __pycache__)

.PHONY: demo install test build-cpp test-cpp test-python test-gpu test-sanitized test-wheel soak lint \
	test-label-studio bench-mpi bench-intel-mpi clean

demo: install
	$(BIN)/python -m torch.distributed.run --standalone --nproc-per-node 2 examples/ddp_digits.py $(ARGS)

install: $(VENV)/instep.stamp

test: test-cpp test-python

build-cpp: $(VENV)/demo.stamp
	$(CMAKE) -S . -B build/cpp -G Ninja -DINSTEP_DEVELOP=ON
	$(CMAKE) --build build/cpp -j $(JOBS)

test-cpp: build-cpp
	$(CTEST) --test-dir build/cpp

test-python: install $(VENV)/test.stamp
	$(BIN)/python -m pytest $(ARGS)

# Needs no network: torch, pytest and the build tools are borrowed from $(PYTHON).
test-gpu: | $(BIN)/python
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(PIP) --no-index --no-build-isolation --no-deps -e . -Cbuild-dir=$(PYTHON_BUILD)
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)
	$(BIN)/python benchmarks/guard_cost.py --cuda --turns 40

# The Huge tests would take the sanitizers minutes, and gigabytes of shadow memory.
test-sanitized: $(VENV)/demo.stamp
	set -e; for kind in thread address,undefined; do \
		$(CMAKE) -S . -B build/$${kind%,*} -G Ninja -DINSTEP_DEVELOP=ON -DINSTEP_SANITIZE=$$kind \
			-DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1"; \
		$(CMAKE) --build build/$${kind%,*} -j $(JOBS) --target instep_tests; \
		$(CTEST) --test-dir build/$${kind%,*} -E Huge; \
	done

# Builds the last commit from its git URL, as a user would, and uses the wheel somewhere else.
test-wheel: $(VENV)/demo.stamp
	set -e; scratch=$$(mktemp -d); trap 'rm -rf $$scratch' EXIT; cd $$scratch; \
	$(BIN)/python -m pip wheel --quiet --no-deps git+file://$(CURDIR); \
	$(BIN)/python -m venv --without-pip venv; \
	$(BIN)/python -m pip --python venv/bin/python install --quiet --no-deps instep-*.whl; \
	$(BIN)/python -c 'import sys; print(*sys.path, sep="\n")' \
		> $$(echo venv/lib/python*/site-packages)/borrowed.pth; \
	venv/bin/python -c 'import instep, sys; assert instep.__file__.startswith(sys.prefix)'; \
	test -s venv/lib/python*/site-packages/instep/active/_labelling/page/static/page.js; \
	venv/bin/instep doctor

# Label Studio calls GitHub whatever its settings say, so it gets a network with only loopback.
test-label-studio: install $(VENV)/test.stamp $(LABEL_STUDIO)
	LABEL_STUDIO=$(abspath $(LABEL_STUDIO)) unshare --net --map-root-user sh -c \
		'ip link set lo up && $(BIN)/python -m pytest tests/python/test_active_label_studio.py $(ARGS)'

build/label-studio/bin/label-studio:
	$(PYTHON) -m venv build/label-studio
	build/label-studio/bin/python -m pip install --quiet 'label-studio==1.23.*'

soak: build-cpp
	build/cpp/tests/cpp/instep_soak $(ARGS)

lint: install build-cpp $(VENV)/lint.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	git ls-files '*.cpp' '*.hpp' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/python .ci/clang_tidy.py build/cpp $(PYTHON_BUILD)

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

.PRECIOUS: $(VENV)/%.stamp
$(VENV)/%.stamp: requirements/%.txt | $(BIN)/python
	$(PIP) -r $<
	touch $@

$(VENV)/instep.stamp: $(VENV)/demo.stamp $(SOURCES)
	$(PIP) --no-build-isolation --no-deps -e . -Cbuild-dir=$(PYTHON_BUILD)
	touch $@
