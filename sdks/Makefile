# Builds and checks the TypeScript, Go and Java clients. The top Makefile and tests/sdks call these targets.
ROOT := $(abspath ..)
BUILD := $(ROOT)/build/sdks
export PATH := $(ROOT)/.venv/bin:$(ROOT)/.tools/conda/bin:$(PATH)

NODE_MODULES := typescript/node_modules/.package-lock.json
COMPILED := typescript/build/.compiled
NPM := cd typescript && npm

# go/ is the client's module. The drivers in go/internal and the tools in go/tools are modules of their
# own, so that users do not get their dependencies.
GO := CGO_ENABLED=0 go
GO_TOOL = $$($(GO) -C $(ROOT)/sdks/go/tools tool -n $(1))

# The JVM's quick compiler is enough for a build, and takes half the CPU.
MVN := MAVEN_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC $$MAVEN_OPTS" mvn -B -q -f java/pom.xml
JARS := java/drivers/target/.built

.PHONY: lint format generate check-generated typescript go java install-java dist test-go test-java

lint: $(NODE_MODULES)
	$(NPM) run --silent lint
	@! gofmt -l go | grep . || { echo 'Run `make -C sdks format`.' >&2; exit 1; }
	set -e; for module in go go/internal; do \
		$(GO) -C $$module mod tidy -diff; \
		$(GO) -C $$module vet ./...; \
		(cd $$module && CGO_ENABLED=0 $(call GO_TOOL,staticcheck) ./...); \
	done
	$(MVN) spotless:check compile spotbugs:check

format: $(NODE_MODULES)
	$(NPM) run --silent format
	gofmt -w go
	$(MVN) spotless:apply

generate: $(NODE_MODULES)
	cd .. && CGO_ENABLED=0 buf generate

check-generated: $(NODE_MODULES)
	@rm -rf $(BUILD)/generated
	cd .. && CGO_ENABLED=0 buf generate --output $(BUILD)/generated
	@for stubs in typescript/src/gen go/gen; do diff -ru $$stubs $(BUILD)/generated/sdks/$$stubs \
		|| { echo 'The generated code is out of date: run `make -C sdks generate`.' >&2; exit 1; }; done

# These three build the conformance and benchmark drivers.
typescript: $(COMPILED)

go:
	$(GO) -C go/internal build -o $(BUILD)/ ./...

java: $(JARS)

# Puts the jars in your local Maven repository.
install-java:
	$(MVN) install -Dmaven.test.skip -pl spring-boot-starter -am

# The top Makefile's `dist` calls this, and gives it VERSION. dist/maven is a Maven repository.
dist: $(NODE_MODULES)
	$(NPM) pack --silent --pack-destination $(ROOT)/dist
	$(MVN) deploy -Dmaven.test.skip -Dmaven.install.skip -pl spring-boot-starter -am \
		-DaltDeploymentRepository=dist::file:$(ROOT)/dist/maven
	rm -rf $(BUILD)/semel-go-$(VERSION) && mkdir -p $(BUILD)/semel-go-$(VERSION)
	cp -R go/*.go go/go.mod go/go.sum go/README.md go/gen $(BUILD)/semel-go-$(VERSION)
	tar -C $(BUILD) --exclude '*_test.go' -czf $(ROOT)/dist/semel-go-$(VERSION).tar.gz semel-go-$(VERSION)

# It needs a server at SEMEL_ADDRESS, and empty databases at POSTGRES_URL and MYSQL_DSN.
test-go:
	$(GO) -C go test -count=1 .
	$(GO) -C go/internal test -count=1 ./databases

# It needs a server at SEMEL_ADDRESS.
test-java: $(JARS)
	$(MVN) -pl client surefire:test

# These two run only when a source has changed, since a test beside this one may be loading the output.
$(JARS): $(ROOT)/protos/semel/v1/idempotency.proto $(wildcard java/pom.xml java/*/pom.xml) \
		$(shell find java/*/src -type f)
	$(MVN) package -DskipTests
	@touch $@

$(COMPILED): $(NODE_MODULES) typescript/tsconfig.json \
		$(shell find typescript/src typescript/test typescript/drivers -name '*.ts')
	$(NPM) exec --no -- tsc
	@touch $@

$(NODE_MODULES): typescript/package-lock.json
	$(NPM) ci --ignore-scripts --no-audit --no-fund
