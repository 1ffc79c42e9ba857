# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The slow suites: the benchmarks at small sizes, the notebooks, and random schedules.
THOROUGH := tests/benchmarks tests/views/test_notebooks.py tests/test_random_steps.py

.PHONY: test thorough pytorch browser wheel lint demo benchmark islpy soak

$(BIN)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# PyCUDA builds against the driver, so it is installed only where there is a GPU.
$(BIN)/.gpu: $(BIN)/.installed
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python -m pip install --quiet --editable '.[cuda]'; fi
	touch $@

$(BIN)/.browser: $(BIN)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[browser]'
	touch $@

test: $(BIN)/.gpu
	$(BIN)/python -m pytest -q -n auto $(addprefix --ignore=,$(THOROUGH))

thorough: $(BIN)/.gpu
	$(BIN)/python -m pytest -q -n auto $(THOROUGH)

# Drives JupyterLab in the `chromium` on PATH, or in $CHROMIUM, and leaves screenshots in build/screenshots.
browser: $(BIN)/.browser
	$(BIN)/python -m pytest -q tests/views/browser

# PyTorch is large, and nothing else may need it, so it has an environment of its own.
build/pytorch/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv build/pytorch
	build/pytorch/bin/python -m pip install --quiet --editable '.[pytorch,testing]'
	touch $@

pytorch: build/pytorch/.installed
	build/pytorch/bin/python -m pytest -q tests/pytorch 'tests/test_docs.py::test_a_page_prints_what_it_shows[docs/pytorch.md]'

# Builds dist/, and tries the wheel where nothing else is installed.
wheel: $(BIN)/.installed
	rm -rf dist
	$(BIN)/python -m build --quiet
	$(PYTHON) -m venv --clear build/fresh
	build/fresh/bin/python -m pip install --quiet dist/*.whl
	build/fresh/bin/python -I .ci/installed.py

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict polysched
	$(BIN)/lint-imports

# The published islpy leaks. This builds a wheel that does not, into build/islpy.
build/islpy/.built: tools/repair_islpy.py | $(BIN)/.installed
	rm -rf build/islpy
	$(BIN)/python tools/repair_islpy.py build/islpy
	$(BIN)/python -m pip install --quiet --no-deps --target build/islpy/site build/islpy/*.whl
	touch $@

islpy: build/islpy/.built

# 10,000 calls and 1,000 compilations for each target, on that islpy. Fails if memory grows.
soak: $(BIN)/.gpu islpy
	PYTHONPATH=build/islpy/site $(BIN)/python -m tests.soak $(SOAK)

demo: $(BIN)/.gpu
	$(BIN)/python examples/demo.py

benchmark: $(BIN)/.gpu
	$(BIN)/python -m pip install --quiet --editable '.[benchmark]'
	$(BIN)/python -m benchmarks.table
