PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs test test-quick test-bounds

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

QUICK_TESTS := common kernels/test_jit.py q_learning base/test_online_contract.py planning/test_planning.py \
	perturbations/test_perturbations.py ppo/test_one_call.py robustness/test_blame.py test_promises.py test_docstrings.py

test-quick: install
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK_TESTS:%=tests/%)

KERNEL_TESTS := compiled kernels planning envs/test_simulator.py base/test_masks.py robustness/test_curves.py q_learning tdc ppo

test-bounds: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(KERNEL_TESTS:%=tests/%)
