"""The gateway in front of servers/handler.py, called as Restate and the middleware are."""

from benchmarks.drivers.with_restate import tasks
from benchmarks.drivers.with_semel import http

__all__ = ["http", "tasks"]
