"""The last release. Its callers are today's, run with the release's client."""

from benchmarks.drivers.with_semel import batches, stubs, tasks, threads

__all__ = ["batches", "stubs", "tasks", "threads"]
