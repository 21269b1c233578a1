PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test pytest test-cluster gpu lint docs lock

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[datasets,hf,sample,slurm,tensorboard,dev]'
	touch $@

demo: install
	$(BIN)/lengthgen demo --out out/demo

test: install
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadgroup

test-cluster: install
	scripts/with-slurm $(BIN)/pytest --quiet tests/cluster

gpu: install
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA GPU")'
	$(BIN)/python benchmarks/gpu.py; status=$$?; \
	$(BIN)/pytest --quiet -m 'gpu or triton' --numprocesses auto --maxprocesses 8 && exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/reference.py > docs/reference.md
	$(BIN)/python scripts/tables.py

lock:
	{ head -n 1 constraints.txt; $(BIN)/python -m pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//'; } > constraints.new
	mv constraints.new constraints.txt
