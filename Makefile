# Each target sets up what it needs in .venv. Pass options in ARGS: make reproduce ARGS="--preset fast"
PYTHON ?= python3.15
PY ?= .venv/bin/python

.PHONY: one-page demo test lint lecture notebook reproduce bench cuda-check

one-page: .venv/run
	$(PY) -m experiments.one_page

demo: .venv/run
	$(PY) -m experiments.demo $(ARGS)

test: .venv/dev
	$(PY) -m pytest $(ARGS)

lint: .venv/dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

runs/demo/model.pt: | .venv/run
	$(PY) -m experiments.demo

lecture: .venv/run runs/demo/model.pt
	$(PY) -m experiments.lecture runs/demo data/demo $(ARGS)

notebook: .venv/dev runs/demo/model.pt
	$(PY) -m experiments.notebook

reproduce: .venv/run
	$(PY) -m experiments.reproduce $(ARGS)

bench: .venv/dev
	$(PY) -m experiments.bench $(ARGS)

cuda-check: .venv/dev
	$(PY) -m pytest -rs tests/test_cuda.py $(ARGS)

.venv/run .venv/dev: pyproject.toml
	@echo setting up .venv: this takes a few minutes the first time
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --group $(@F)
	touch $@
