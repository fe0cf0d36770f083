"""The rules for gRPC calls."""
