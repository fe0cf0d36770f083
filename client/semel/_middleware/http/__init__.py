"""The rules for HTTP requests and responses."""
