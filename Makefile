# Everything is installed inside the checkout, except the system programs that `make tools` gets.
PYTHON ?= python3
# The tests start Python hundreds of times, and would compile every library anew each time.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
VERSION = $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' client/semel/__init__.py)
# What builds the image: docker, podman or buildah.
BUILDER ?= docker
# Tests mostly wait for servers, so more workers than cores still helps. 0 runs them in turn.
WORKERS ?= 4
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile

# Generated code refuses a runtime older than its generator, so this version sets the floors of
# grpcio and protobuf in pyproject.toml. Its old protobuf is why it has an environment of its own.
GENERATOR_VERSION := 1.71.2
GENERATOR := .tools/grpcio-tools-$(GENERATOR_VERSION)
protoc = $(GENERATOR)/bin/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) protos/semel/v1/*.proto

.PHONY: help serve gateway console demo install tools all-tools test-fast test test-all test-citus \
	lint format generate check-generated lint-sdks conformance chaos ledger simulate soak bench \
	constraints dist image version

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

serve: .venv/.server ## Run the server; ARGS="--store URL --redis URL" passes flags
	@exec $(BIN)/semel serve $(ARGS)

gateway: .venv/.gateway ## Protect an HTTP service; ARGS="--upstream URL ..." passes flags
	@exec $(BIN)/semel gateway --embedded 127.0.0.1:50051 $(ARGS)

console: .venv/.console ## Serve the web console; ARGS="--address HOST:PORT" passes flags
	@exec $(BIN)/semel console $(ARGS)

demo: .venv/.console ## Retry payments with and without Semel; ARGS=--console then opens the console
	@exec $(BIN)/python -m examples.demo $(ARGS)

install: .venv/.dev ## Install the client, the server and the development packages into .venv

tools: ## Install Redis and Postgres, if they are missing
	@scripts/install-tools.sh

all-tools: ## Install the other programs that `make test-all` runs
	@scripts/install-tools.sh --all

test-fast: install ## Run the tests that need no outside program; ARGS goes to pytest
	$(PYTEST) -m "fast and not extended" $(ARGS)

test: install tools ## Run those, and the tests that need Redis and Postgres
	$(PYTEST) -m "not extended" $(ARGS)

test-all: install all-tools ## Run those, and the tests that need other programs, builds or minutes
	$(PYTEST) $(ARGS)

test-citus: install tools ## Run the tests that need the Citus extension, which no other target runs
	$(PYTEST) -m citus $(ARGS)

lint: install ## Check style, types, import layers and the protos
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

lint-sdks: install all-tools ## Lint and type-check the TypeScript, Go and Java clients, and check their stubs
	$(MAKE) -C sdks lint check-generated

conformance: install all-tools ## Run the conformance suite on all four clients
	$(BIN)/python -m sdks.conformance $(ARGS)

format: install ## Format the code and sort imports
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

generate: $(GENERATOR)/.installed ## Regenerate client/semel/v1 from protos/
	$(call protoc,client)

check-generated: $(GENERATOR)/.installed ## Fail if client/semel/v1 differs from protos/
	@rm -rf build/generated && mkdir -p build/generated
	$(call protoc,build/generated)
	@diff -ru -x __init__.py -x __pycache__ client/semel/v1 build/generated/semel/v1 \
		|| { echo 'The generated code is out of date: run `make generate`.' >&2; exit 1; }

chaos: install all-tools ## Check the promises under injected faults
	$(BIN)/python -m tests.faults.chaos $(ARGS)

ledger: install all-tools ## Count the effects of real applications' payments under faults
	$(BIN)/python -m tests.ledger $(ARGS)

simulate: install ## Check the servers in a seeded simulation on virtual time
	$(BIN)/python -m tests.simulation $(ARGS)

soak: install tools ## Watch memory and table size under a long load
	$(BIN)/python -m tests.faults.soak $(ARGS)

bench: install all-tools ## Run the benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

dist: .tools/build/bin/pyproject-build ## Build the Python, npm, Maven and Go packages into dist/
	rm -rf dist
	$< --outdir dist
	$(MAKE) -C sdks dist VERSION=$(VERSION)

image: ## Build the image semel:VERSION; BUILDER=podman or BUILDER=buildah replaces docker
	$(BUILDER) build --tag semel:$(VERSION) $(ARGS) .

version: ## Copy the version from client/semel/__init__.py to the other clients and the manifests
	$(PYTHON) scripts/version.py

constraints: .tools/uv/bin/uv ## Pin new dependencies in constraints.txt; ARGS=--upgrade moves all
	$< pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make constraints' -o constraints.txt $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo \
		'Semel needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12' >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-tools.sh --venv
	$(PYTHON) -m venv .venv

.venv/.server .venv/.gateway .venv/.console .venv/.dev: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[$*]'
	@touch $@ .venv/.server $(if $(filter dev,$*),.venv/.gateway .venv/.console)

$(GENERATOR)/.installed:
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/python $(INSTALL) grpcio-tools==$(GENERATOR_VERSION)
	@touch $@

.tools/build/bin/pyproject-build:
	$(PYTHON) -m venv .tools/build
	.tools/build/bin/python $(INSTALL) --constraint constraints.txt build

.tools/uv/bin/uv:
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python $(INSTALL) uv
