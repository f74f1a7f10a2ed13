PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-newest

demo: $(VENV)/installed
	$(BIN)/asyncslice demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/requirements: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/installed: $(VENV)/requirements pyproject.toml setup.py $(wildcard asyncslice/read/kernel/*)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# The tests that need no torch, on a newer Python with the newest release of each dependency.
NEWEST_PYTHON ?= python3.13
NEWEST := .venv-newest
WITHOUT_TORCH := import tomllib; \
	needs = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
	print(*(need for need in needs if not need.startswith("torch")), sep="\n")

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/pytest -n 2 --dist worksteal

$(NEWEST)/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -c '$(WITHOUT_TORCH)' > $(NEWEST)/requirements.txt
	$(NEWEST)/bin/pip install --quiet --upgrade -r $(NEWEST)/requirements.txt \
		obstore tensorstore ome-zarr-models nifti-zarr hypothesis pytest pytest-timeout pytest-xdist
	$(NEWEST)/bin/pip install --quiet --no-deps --editable .
	touch $@
