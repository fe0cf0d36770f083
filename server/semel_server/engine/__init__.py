"""Runs commands: asks Redis, applies the rules, commits in groups and wakes waiters."""

from semel_server.engine.engine import Engine

__all__ = ["Engine"]
