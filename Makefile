# Each target installs what it needs into .venv, on the interpreter that .python-version names.
BIN := .venv/bin
RUNTIME := .venv/.runtime-installed
DEVELOPMENT := .venv/.development-installed

# Without uv on PATH, any Python 3 installs it into .venv-uv.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv 2>/dev/null),.venv-uv/bin/uv)
INSTALL := "$(UV)" pip install --quiet --compile-bytecode --python .venv
UV_BOOTSTRAP := $(filter .venv-uv/bin/uv,$(UV))

.PHONY: demo test bench docs lint lock schema

demo: $(RUNTIME)
	$(BIN)/python examples/support_desk/triage.py

test: $(DEVELOPMENT)
	$(BIN)/pytest --numprocesses=auto --dist=loadgroup

# DATA is a directory of the public labelled sets. SUITES selects benchmark suites.
DATA ?= data
PEER ?= .venv-peers/bin/python
bench: $(DEVELOPMENT) | $(PEER)
	$(BIN)/python -m benchmarks --data $(DATA) --peer-python $(PEER) $(SUITES)

docs: $(DEVELOPMENT)
	$(BIN)/python scripts/generate_reference.py > docs/reference.md
	$(BIN)/zensical build --strict

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Locked versions stay unless you run: make lock LOCK_FLAGS=--upgrade
lock: | $(UV_BOOTSTRAP)
	"$(UV)" pip compile pyproject.toml --all-extras --group dev --universal \
		--no-header --no-annotate --quiet --output-file requirements.lock $(LOCK_FLAGS)

schema: $(RUNTIME)
	$(BIN)/python -c 'import adjudge, json; print(json.dumps(adjudge.Evidence.json_schema(), indent=2))' \
		> docs/schema/evidence-v2.json
	$(BIN)/python -c 'import adjudge, json; print(json.dumps(adjudge.Recorded.json_schema(), indent=2))' \
		> docs/schema/decision-v2.json

$(RUNTIME): pyproject.toml requirements.lock .venv/pyvenv.cfg
	$(INSTALL) --constraints requirements.lock --editable .
	touch $@

$(DEVELOPMENT): $(RUNTIME)
	$(INSTALL) --requirements requirements.lock
	touch $@

.venv/pyvenv.cfg: .python-version | $(UV_BOOTSTRAP)
	"$(UV)" venv --quiet --clear .venv

# pyenv's python3 obeys .python-version and fails if that version is missing, so this runs outside the project.
.venv-uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet --constraint requirements.lock uv

PEER_PYTHON_VERSION ?= $(shell cat .python-version)
.venv-peers/bin/python: | $(UV_BOOTSTRAP)
	"$(UV)" venv --quiet --python $(PEER_PYTHON_VERSION) .venv-peers
	"$(UV)" pip install --quiet --python .venv-peers torch transformers || (rm -rf .venv-peers; false)
