"""Metrics, decision lines and traces. None of them holds a key, a scope, a token or a payload."""
