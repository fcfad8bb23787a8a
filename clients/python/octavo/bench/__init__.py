"""The benchmark. docs/benchmarking.md gives its method."""
