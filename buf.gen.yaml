# `make -C sdks generate` writes the TypeScript and Go stubs with this. Add a plugin here for another
# language. `make generate` writes Python's.
version: v2
inputs:
  - directory: protos
    paths: [protos/semel/v1/idempotency.proto]
plugins:
  - local: [go, -C, sdks/go/tools, tool, protoc-gen-go]
    out: sdks/go/gen
    opt: paths=source_relative
  - local: [go, -C, sdks/go/tools, tool, protoc-gen-go-grpc]
    out: sdks/go/gen
    opt: paths=source_relative
  - local: sdks/typescript/node_modules/.bin/protoc-gen-ts_proto
    out: sdks/typescript/src/gen
    opt:
      - annotateFilesWithVersion=false
      - outputJsonMethods=false
      - outputServices=grpc-js
      - outputPartialMethods=false
      - forceLong=bigint
      - useOptionals=all
      - importSuffix=.js
      - comments=false
