PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark gpu-check

demo: .venv/.installed
	$(BIN)/vqa demo

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

benchmark: .venv/.installed
	$(BIN)/python benchmarks/speed.py

gpu-check: .venv/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	$(BIN)/vqa doctor --device cuda
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/speed.py extract train

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.installed
