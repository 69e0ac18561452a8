VERSION := $(shell cat .python-version)
# The interpreters, each as a version or a path.
PYTHON ?= $(VERSION)
# HealthChain does not install on 3.14.
PEER_PYTHON ?= >=3.11,<3.14

BIN := .venv/bin
# uv finds an interpreter, or else downloads it. A machine that lacks uv gets one inside the checkout.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
OWN_UV := $(filter .venv-uv/%,$(UV))
INSTALL := "$(UV)" pip install -q --compile-bytecode

.PHONY: demo test bench constraints

demo: .venv/.service
	$(BIN)/immune-cds demo

# Tests and benchmarks call their own servers, which a proxy cannot reach.
test bench: export no_proxy := 127.0.0.1,localhost,$(or $(no_proxy),$(NO_PROXY))

test: .venv/.everything .venv/.sekmet node_modules/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist loadfile

bench: .venv/.everything .venv/.peer
	$(BIN)/python -m benchmarks.hooks .venv/peer/bin/python
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.slow_server
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.prescreen
	$(BIN)/python -m benchmarks.eeg
	$(BIN)/python -m benchmarks.load --soak 10

# Moves every pin to the latest release that the libraries allow each other.
constraints: .venv/.python
	"$(UV)" pip compile -q --upgrade --all-extras --no-header --no-annotate pyproject.toml -o constraints.txt

# Any Python will do. It starts outside the checkout, where pyenv would insist on .python-version.
.venv-uv/bin/uv:
	@(cd / && python3 -m venv --clear "$(CURDIR)/.venv-uv") >/dev/null 2>&1 \
	    || { echo "Install uv, or Python 3 with its venv module, and run make again." >&2; exit 1; }
	.venv-uv/bin/pip install -q -c constraints.txt uv

.venv/.python: .python-version | $(OWN_UV)
	@said=$$("$(UV)" venv -q --clear --python "$(PYTHON)" .venv 2>&1) \
	    || { echo "Install Python $(VERSION) and run make again. uv says: $$(echo "$$said" | head -n 1)" >&2; exit 1; }
	@$(BIN)/python -V | grep -qF " $(VERSION)." \
	    || { echo "PYTHON=$(PYTHON) is not Python $(VERSION). Leave it out, and uv finds one." >&2; exit 1; }
	@touch $@

.venv/.service: pyproject.toml constraints.txt .venv/.python
	$(INSTALL) --python .venv -c constraints.txt -e .
	touch $@

.venv/.everything: pyproject.toml constraints.txt .venv/.python
	$(INSTALL) --python .venv -c constraints.txt -e '.[train,eeg,postgres,cluster,dev]'
	touch $@

.venv/.sekmet: tests/sekmet-requirements.txt .venv/.python
	"$(UV)" venv -q --clear --python .venv .venv/sekmet
	$(INSTALL) --python .venv/sekmet -r $<
	touch $@

.venv/.peer: benchmarks/peer-requirements.txt .venv/.python
	"$(UV)" venv -q --clear --no-project --python "$(PEER_PYTHON)" .venv/peer
	$(INSTALL) --python .venv/peer -r $<
	touch $@

# Without npm, the tests that need these tools are skipped.
node_modules/.installed: package.json
	if command -v npm >/dev/null; then \
	    npm install --loglevel error --engine-strict --no-package-lock --ignore-scripts --no-audit --no-fund && touch $@; \
	fi
