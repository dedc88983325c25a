PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pip leaves compiling to the first import, which must be allowed to keep its work.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo install test lint

demo: install
	$(BIN)/accelerate launch --config_file configs/accelerate/one-gpu.yaml bench/run.py demo
	$(BIN)/loaderbench demo --backend all --num-workers 0 --epochs 4 --max-seconds 1

install: $(VENV)/installed

# Most installed modules are never imported, so pip does not compile them.
# The last step compiles the rest, and librosa's kernels, now rather than during the first run.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import accelerate, librosa, loaderbench.studies.runner; librosa.load'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,litdata]'
	$(BIN)/python benchmarks/engines.py
