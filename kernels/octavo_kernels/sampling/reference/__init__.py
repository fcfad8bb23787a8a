"""The same operations in plain PyTorch, for CPUs and for testing the kernels."""
