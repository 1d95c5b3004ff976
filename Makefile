VERSION := $(shell cat .python-version)
PYTHON = python$(VERSION)
# Add cuda for an NVIDIA GPU: make demo EXTRAS=cuda
EXTRAS ?=
BIN := .venv/bin
comma := ,
INSTALLED := .venv/installed$(if $(EXTRAS),-$(EXTRAS))
DEV_INSTALLED := $(INSTALLED)-dev

VENV := .venv/pyvenv.cfg
get_version = $(shell $(1) -c 'import sys; print(sys.version)' 2>/dev/null)
EXPECTED_VERSION := $(call get_version,$(PYTHON))

ifeq ($(EXPECTED_VERSION),)
$(error $(PYTHON) was not found. Get it with `uv python install $(VERSION)`, \
  with `pyenv install $(VERSION)` or from python.org, or name it: make PYTHON=/path/to/python)
endif
ifneq ($(EXPECTED_VERSION),$(call get_version,$(BIN)/python))
.PHONY: $(VENV)
endif
.PHONY: demo test lint bench gpu

demo: $(INSTALLED)
	$(BIN)/python -m launch.demo

test: $(DEV_INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet -e ".[bench]"
	$(BIN)/python -m pip install --quiet --no-deps openvino  # It requires an older NumPy.
	$(BIN)/python -m benchmarks.speed.run

gpu: $(DEV_INSTALLED)
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.speed.gpu

# The directory is cleared only if it is a virtual environment.
$(VENV):
	$(PYTHON) -m venv $(if $(wildcard $(VENV)),--clear) .venv

$(INSTALLED): pyproject.toml $(VENV)
	$(BIN)/python -m pip install --quiet -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(DEV_INSTALLED): pyproject.toml $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@ $(INSTALLED)
