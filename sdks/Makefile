# Builds and checks the TypeScript and Go clients. The top Makefile and tests/sdks call these targets.
ROOT := $(abspath ..)
BUILD := $(ROOT)/build/sdks
export PATH := $(ROOT)/.venv/bin:$(ROOT)/.tools/conda/bin:$(PATH)

NODE_MODULES := typescript/node_modules/.package-lock.json
COMPILED := typescript/build/.compiled
NPM := cd typescript && npm

# Go reads its requirements from a copy of go.mod, so that a build changes nothing in the checkout.
GO_MOD := $(BUILD)/go.mod
GO := cd go && CGO_ENABLED=0 GOFLAGS='-modfile=$(GO_MOD) -mod=mod -buildvcs=false'
STATICCHECK := $$(command -v go-staticcheck || echo staticcheck)
DEBIAN := /usr/share/gocode/src
DIRECT := google.golang.org/grpc google.golang.org/protobuf
INDIRECT := google.golang.org/genproto github.com/golang/protobuf \
	golang.org/x/net golang.org/x/sys golang.org/x/text

.PHONY: lint format generate check-generated typescript go test-go go-mod

lint: $(NODE_MODULES) $(GO_MOD)
	$(NPM) run --silent lint
	@! gofmt -l go | grep . || { echo 'Run `make -C sdks format`.' >&2; exit 1; }
	$(GO) go vet ./...
	$(GO) $(STATICCHECK) ./...

format: $(NODE_MODULES)
	$(NPM) run --silent format
	gofmt -w go

# The Go stubs must build with grpc-go 1.33, so they come from Debian 12's generators.
generate: $(NODE_MODULES)
	cd .. && buf generate

# tests/sdks/test_stubs.py checks Go's, whichever generator is installed.
check-generated: $(NODE_MODULES)
	@rm -rf $(BUILD)/generated
	cd .. && buf generate --output $(BUILD)/generated
	@diff -ru typescript/src/gen $(BUILD)/generated/sdks/typescript/src/gen \
		|| { echo 'The generated code is out of date: run `make -C sdks generate`.' >&2; exit 1; }

# These two build the conformance and benchmark drivers.
typescript: $(COMPILED)

go: $(GO_MOD)
	$(GO) go build -o $(BUILD)/ ./internal/...

# It needs a server at SEMEL_ADDRESS.
test-go: $(GO_MOD)
	$(GO) go test -count=1 .

go-mod: $(GO_MOD)

# Only when a source has changed, since a test beside this one may be loading the output.
$(COMPILED): $(NODE_MODULES) typescript/tsconfig.json \
		$(shell find typescript/src typescript/test typescript/drivers -name '*.ts')
	$(NPM) exec --no -- tsc
	@touch $@

$(NODE_MODULES): typescript/package-lock.json
	$(NPM) ci --ignore-scripts --no-audit --no-fund

# Where Debian 12's libraries are installed they stand in for the modules, and nothing is downloaded.
# An indirect one gets a version above any that the others ask for.
$(GO_MOD): go/go.mod Makefile
	@mkdir -p $(BUILD) && cp go/go.mod $@
	@if grep -qs '"1\.33\.' $(DEBIAN)/google.golang.org/grpc/version.go; then \
		for module in $(INDIRECT); do echo "require $$module v1.99.0"; done; \
		for module in $(DIRECT) $(INDIRECT); do echo "replace $$module => $(DEBIAN)/$$module"; done; \
	fi >> $@
