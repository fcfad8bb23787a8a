"""Compiles the kernels ahead of time, with no GPU: `python -m octavo_kernels.aot`."""
