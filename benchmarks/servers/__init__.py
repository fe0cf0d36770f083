"""Small servers that the benchmark runs as `python -m benchmarks.servers.NAME PORT ...`."""
