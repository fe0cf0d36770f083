# `buf generate` writes the stubs for examples/go. Add a plugin here for another language.
# Node reads the proto as it runs, and `make generate` writes Python's stubs.
version: v2
plugins:
  - local: protoc-gen-go
    out: examples/go/gen
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: examples/go/gen
    opt: paths=source_relative
