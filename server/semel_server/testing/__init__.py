"""Test support for applications that use the Python client. pytest imports this on every run."""
