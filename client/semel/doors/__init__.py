"""What the HTTP middlewares and the gRPC interceptors share. Nothing here is public."""
