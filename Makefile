# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The slow suites: the benchmarks at small sizes, the notebooks, and random schedules.
THOROUGH := tests/benchmarks tests/views/test_notebooks.py tests/whole_programs/test_random_steps.py

HAS_GPU := $(BIN)/python -c 'from polysched.runtime.cuda.devices import probe; raise SystemExit(isinstance(probe(), str))'
PYTEST := $(BIN)/python -m pytest -q -n auto

# Runs the tests that the arguments select. Those that need a GPU get the mock driver, unless there is one.
define run_tests
	if $(HAS_GPU); then here='not mock' mocked='mock'; else here='not gpu' mocked='gpu'; fi; \
	$(PYTEST) -m "$$here" $(1) && tests/driver/run $(PYTEST) -m "$$mocked" $(1)
endef

.PHONY: gpu mock-driver test thorough pytorch browser wheel lint demo benchmark gpu-report islpy soak compare steps

$(BIN)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(BIN)/.pycuda: | $(BIN)/.installed
	$(BIN)/polysched install-pycuda
	touch $@

# PyCUDA takes minutes to build, so what can do without a GPU gets it only where there is one.
gpu: $(BIN)/.installed
	@if $(HAS_GPU); then $(MAKE) --silent $(BIN)/.pycuda; fi

mock-driver: $(BIN)/.installed $(BIN)/.pycuda
	@$(MAKE) --silent -j $$(nproc) -C tests/driver

$(BIN)/.browser: $(BIN)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[browser]'
	touch $@

test: mock-driver
	$(call run_tests,$(addprefix --ignore=,$(THOROUGH)))

thorough: mock-driver
	$(call run_tests,$(THOROUGH))

# Drives JupyterLab in the `chromium` on PATH, or in $CHROMIUM, and leaves screenshots in build/screenshots.
browser: $(BIN)/.browser
	$(BIN)/python -m pytest -q tests/explorer/browser

# PyTorch is large, and nothing else may need it, so it has an environment of its own.
build/pytorch/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv build/pytorch
	build/pytorch/bin/python -m pip install --quiet --editable '.[models,testing]'
	touch $@

pytorch: build/pytorch/.installed
	build/pytorch/bin/python -m pytest -q tests/interop/pytorch 'tests/test_docs.py::test_a_page_prints_what_it_shows[docs/pytorch.md]'

# Builds dist/, and tries the wheel where nothing else is installed. Then it installs for a GPU as the README says.
wheel: mock-driver
	rm -rf dist
	$(BIN)/python -m build --quiet
	$(PYTHON) -m venv --clear build/fresh
	build/fresh/bin/python -m pip install --quiet dist/*.whl
	build/fresh/bin/python -I .ci/installed.py
	build/fresh/bin/python -m pip install --quiet "$$(echo dist/*.whl)[nvrtc]"
	cd build/fresh && bin/polysched install-pycuda
	cd build/fresh && ../../tests/driver/run bin/polysched doctor | grep 'is "cuda", and works'

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict polysched
	$(BIN)/lint-imports

# Writes the type stub of the steps' methods, and the manual's tables of steps.
steps: $(BIN)/.installed
	$(BIN)/python tools/write_steps.py

# Shows which generated sources differ from those of the commit BASE. COMPARE takes the tool's other arguments.
BASE ?= HEAD
compare: $(BIN)/.installed
	$(BIN)/python tools/compare_sources.py $(BASE) $(COMPARE)

# The published islpy leaks. This builds a wheel that does not, into build/islpy.
build/islpy/.built: tools/repair_islpy.py | $(BIN)/.installed
	rm -rf build/islpy
	$(BIN)/python tools/repair_islpy.py build/islpy
	$(BIN)/python -m pip install --quiet --no-deps --target build/islpy/site build/islpy/*.whl
	touch $@

islpy: build/islpy/.built

# 10,000 calls and 1,000 compilations for each target, on that islpy. Fails if memory grows.
soak: gpu islpy
	$(HAS_GPU) || mock=tests/driver/run; PYTHONPATH=build/islpy/site $$mock $(BIN)/python -m tests.soak $(SOAK)

demo: gpu
	$(BIN)/python examples/demo.py

# The host's peers have an environment of their own too.
build/benchmark/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv build/benchmark
	build/benchmark/bin/python -m pip install --quiet --editable '.[benchmark]'
	touch $@

benchmark: gpu build/benchmark/.installed
	$(BIN)/python -m benchmarks.table
	build/benchmark/bin/python -m benchmarks.cpu

# Checks and times every workload on the GPU, in ten minutes at most. Run again, it goes on where it stopped.
gpu-report: gpu
	$(BIN)/python -m benchmarks.gpu_report $(REPORT)
