# Everything is installed into $(VENV) and built in build/. See the README for the targets.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
override PYTHON := $(shell command -v $(PYTHON))
export PATH := $(BIN):$(PATH)
PIP := $(BIN)/python -m pip install --quiet
CMAKE := $(BIN)/cmake

SOURCES := $(shell find CMakeLists.txt include src bindings -type f) pyproject.toml \
	python/_instep_autoload.py

.PHONY: demo install test test-cpp test-python clean

demo: install
	$(BIN)/python -m torch.distributed.run --standalone --nproc-per-node 2 examples/ddp_digits.py $(ARGS)

install: $(VENV)/instep.stamp

test: test-cpp test-python

test-cpp: $(VENV)/demo.stamp
	$(CMAKE) -S . -B build/cpp -G Ninja -DINSTEP_DEVELOP=ON
	$(CMAKE) --build build/cpp -j $(JOBS)
	$(BIN)/ctest --test-dir build/cpp --output-on-failure

test-python: install $(VENV)/test.stamp
	$(BIN)/python -m pytest $(ARGS)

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
	$(PIP) --no-build-isolation --no-deps -e . -Cbuild-dir=build/python-$(notdir $(VENV))
	touch $@
