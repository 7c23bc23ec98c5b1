PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-bounds

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[zoo,dask,box2d,minari,dev]"
	touch $@

demo: install
	$(BIN)/python scripts/demo.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

KERNEL_TESTS := compiled masks balls objectives logs simulator curves features q_learning tdc_control tdc_evaluation

test-bounds: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(KERNEL_TESTS:%=tests/test_%.py)
