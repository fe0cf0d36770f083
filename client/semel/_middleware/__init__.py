"""The framework-free logic of the HTTP middleware, the gRPC interceptors and the gateway."""
