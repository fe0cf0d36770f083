"""The first release. Its callers are today's, run with the release's client."""

from benchmarks.drivers.with_semel import batches, http, stubs, tasks, threads

__all__ = ["batches", "http", "stubs", "tasks", "threads"]
