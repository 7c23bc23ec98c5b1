PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs test test-bounds

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[zoo,dask,box2d,minari,mujoco,onnx,docs,dev]"
	touch $@

demo: install
	$(BIN)/python scripts/demo.py

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

test: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q sb3_robust
	$(BIN)/pytest --numprocesses 2 --dist worksteal

KERNEL_TESTS := compiled kernels planning envs/test_simulator.py base/test_masks.py robustness/test_curves.py q_learning tdc ppo

test-bounds: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(KERNEL_TESTS:%=tests/%)
