"""Real servers on loopback for the tests, the fault harness and the benchmarks.

Nothing here imports pytest. Each server is a context manager that starts on entry.
"""
