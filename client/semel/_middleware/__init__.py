"""What the HTTP middleware, the gRPC interceptors and the gateway share."""
